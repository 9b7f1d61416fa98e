site_name: jaxkern
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Getting started:
      - guide.md
      - intervals.md
      - data.md
      - kernels.md
      - fitting.md
      - posteriors.md
  - Other kinds of data:
      - latent.md
      - groups.md
      - kriging.md
      - observations.md
  - Large data:
      - scaling.md
      - combinations.md
      - performance.md
  - Other kernel methods:
      - rkhs.md
      - constraints.md
      - bayesopt.md
  - Reference:
      - sklearn.md
      - precision.md
      - extending.md
      - changes.md
      - reference.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_missing_types: false  # an inherited constructor has them
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
