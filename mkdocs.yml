site_name: jaxkern
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - guide.md
  - intervals.md
  - data.md
  - kernels.md
  - fitting.md
  - observations.md
  - latent.md
  - groups.md
  - kriging.md
  - scaling.md
  - combinations.md
  - constraints.md
  - rkhs.md
  - posteriors.md
  - svm_pca.md
  - structured_kernels.md
  - bayesopt.md
  - extending.md
  - files.md
  - sklearn.md
  - precision.md
  - performance.md
  - migrating.md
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
