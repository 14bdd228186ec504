PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.package
	$(BIN)/learnobs demo

# One numerical thread for each of pytest's workers.
test: .venv/.dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml backends.yaml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml backends.yaml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ .venv/.package
