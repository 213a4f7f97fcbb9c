PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-nvfuser test-interpreters lint

demo: .venv/.demo
	$(BIN)/python -m benchmarks.demo

test: .venv/.test
	$(BIN)/python -m pytest -q -m "not slow"

test-slow: .venv/.test
	$(BIN)/python -m pytest -q -m slow

test-nvfuser:
	bash .ci/nvfuser

test-interpreters:
	bash .ci/interpreters

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable . torchvision
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test,benchmarks,lint]"
	touch $@
