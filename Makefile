# Each target builds the environment that it needs, in a folder .venv*.
PYTHON ?= python3
DEV := .venv/bin
TESTS ?= not slow and not release
BENCHMARKS := first_call many_fits exact observations constrained research ridge iterative sparse intervals \
	variational sites kriging state_space groups svm_pca bayesopt laboratory

# Installing compiles no bytecode: Python compiles and keeps the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-sample test-release test-oldest lint docs bench bench-all bench-device

demo: .venv-demo/ready
	.venv-demo/bin/python examples/forecast_co2.py

# One BLAS thread for each worker: idle BLAS threads spin, and starve the other workers.
PYTEST = OPENBLAS_NUM_THREADS=1 $(DEV)/pytest -n auto --maxprocesses 4 --dist worksteal

test: .venv/ready
	$(PYTEST) -m "$(TESTS)"

# What differs most between versions of JAX, on the newest that Python 3.11 can have.
SAMPLE := as_users precision interface format_1 format_2 format_3 callables names gp/sites \
	numerics/hoisting rkhs/min_norm
test-sample: DEV := .venv-3.11/bin
test-sample: .venv-3.11/ready
	$(PYTEST) -m "not slow and not release" \
		$(foreach name,$(SAMPLE),tests/$(dir $(name))test_$(notdir $(name)).py)

test-release: .venv/ready test-oldest
	JAXKERN_PLAIN_XLA=1 $(PYTEST) -m release

test-oldest: DEV := .venv-oldest/bin
test-oldest: .venv-oldest/ready
	$(PYTEST) -m "not release"

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

docs: .venv/ready
	$(DEV)/mkdocs build --strict

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.exact

bench-all: .venv-bench/ready
	for name in $(BENCHMARKS); do .venv-bench/bin/python -m benchmarks.$$name || exit; done

bench-device: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.devices

# The lower bounds of pyproject.toml, which are the versions of hosted notebooks.
.venv-oldest/ready: PINS = $(shell sed -nE 's/^ *(sklearn = \[)?"([a-z-]+)>=([0-9.]+)[",].*/\2==\3/p' pyproject.toml)
.venv-3.11/ready .venv-oldest/ready: override PYTHON := python3.11
.venv/ready .venv-3.11/ready .venv-oldest/ready: EXTRA := dev
.venv-demo/ready: EXTRA := examples
.venv-bench/ready: EXTRA := bench
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRA)]" $(PINS)
	touch $@
