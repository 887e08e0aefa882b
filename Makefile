# Each target installs what it needs into .venv first.
PYTHON ?= python3
RANKS ?= 2
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Tests start hundreds of processes, and without bytecode each takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint arm

serve: .venv/installed
	$(BIN)/cpuinfer serve --tensor-parallel-size $(RANKS) $(ARGS)

# Files run by name: by their number of tests, the slowest would come last, with one core idle.
test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

arm: .venv/installed-test
	$(BIN)/python -m tests.arm.check $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools/*.py
	$(BIN)/mypy --config-file tools/compare/mypy.ini tools/compare
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ .venv/installed
