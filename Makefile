PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
EXTRAS ?= all
BIN := $(VENV)/bin
UV ?= $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),.venv-uv/bin/uv)
UV_BOOTSTRAP := $(filter .venv-uv/bin/uv,$(UV))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable
VENV_STAMP := $(VENV)/.python-$(PYTHON_VERSION)
PYTEST := $(BIN)/python -m pytest -n auto --dist loadfile

# The core also runs on a Python version that Great Expectations and Dagster do not support.
CORE_PYTHON_VERSION ?= 3.15
CORE_VENV ?= .venv-core
CORE_TESTS := $(wildcard $(patsubst %,tests/*/test_%.py,beans compare expressions gate layouts lazy predictor web_service sql_install stored cli))

export GX_ANALYTICS_ENABLED := false

.PHONY: help install demo test test-core run-core-tests lint bench macro-reset clean

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed 's/:.*## /\t/'

install: $(VENV_STAMP) | $(UV_BOOTSTRAP) ## Install the package in .venv; select extras as EXTRAS=plot,dagster
	$(INSTALL) '.[$(EXTRAS)]'

demo: $(VENV)/.demo ## Calibrate a digits model, print its sets and gate them
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev ## Run the tests; pass pytest's options as ARGS="..."
	$(PYTEST) $(ARGS)

test-core: ## Run the core's tests on the latest Python
	$(MAKE) run-core-tests PYTHON_VERSION=$(CORE_PYTHON_VERSION) VENV=$(CORE_VENV)

run-core-tests: $(VENV)/.core
	$(PYTEST) $(CORE_TESTS) $(ARGS)

lint: $(VENV)/.dev ## Run ruff on all code, and mypy and import-linter on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev ## Time cp_frames beside MAPIE; pass sections as ARGS="..."
	$(BIN)/python -m benchmarks $(ARGS)

macro-reset: $(VENV)/.dev ## Regenerate sql/001_reset_macros.sql and uninstall.sql after changing the list of macros
	$(BIN)/python -m tools.generate_macro_reset

clean: ## Remove the virtual environments
	rm -rf $(VENV) $(CORE_VENV) .venv-uv

# Runs outside the checkout: a pyenv shim fails here if the version in .python-version is missing.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv

# Keeps an existing environment only if it has PYTHON_VERSION.
$(VENV_STAMP): | $(UV_BOOTSTRAP)
	$(BIN)/python --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' \
		|| $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) $(VENV)
	touch $@

$(VENV)/.demo: STAMP_EXTRAS := sklearn,great-expectations
$(VENV)/.core: STAMP_EXTRAS := test,plot
$(VENV)/.dev: STAMP_EXTRAS := dev
$(VENV)/.demo $(VENV)/.core $(VENV)/.dev: pyproject.toml $(VENV_STAMP) | $(UV_BOOTSTRAP)
	$(INSTALL) '.[$(STAMP_EXTRAS)]'
	touch $@
