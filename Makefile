PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: lab demo bench test lint suite versions

lab: $(VENV)/installed
	$(BIN)/cocolab lab

demo: $(VENV)/installed
	$(BIN)/cocolab demo

bench: $(VENV)/installed-test
	$(BIN)/cocolab bench

test: $(VENV)/installed-test
	$(MAKE) --jobs 2 lint suite

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

suite: $(VENV)/installed-test
	OMP_NUM_THREADS=1 COCOLAB_SCALE=smoke COCOLAB_RESULTS="$$(mktemp -d)" \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --nbmake tests notebooks

# The quick tests on the oldest versions that pyproject.toml allows, and on the newest.
NEWEST_PYTHON ?= 3.13

versions: $(VENV)/installed-test
	$(call test_on,oldest,$(BIN)/python,lowest-direct)
	$(call test_on,newest,$(NEWEST_PYTHON),highest)

define test_on
$(BIN)/uv venv --quiet --clear --python $(2) build/$(1)
$(BIN)/uv pip install --quiet --python build/$(1) --resolution $(3) \
	--editable '.[bench,dask,opencl,transformers]'
$(BIN)/uv pip install --quiet --python build/$(1) --editable '.[test]'
OMP_NUM_THREADS=1 build/$(1)/bin/pytest --numprocesses 2 --dist loadfile --quick
endef

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cocolab needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@ $(VENV)/installed
