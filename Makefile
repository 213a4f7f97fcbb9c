PYTHON ?= python3
BIN := .venv/bin
# Compiling uses one core, so two processes share the work. Their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow test-long test-triton gpu-check test-nvfuser test-cpu-only test-interpreters lint
.PHONY: test-arm test-windows test-installed

demo: .venv/.demo
	$(BIN)/python -m benchmarks.demo

test: .venv/.test
	$(PYTEST) -m "not slow"

test-slow: .venv/.test
	$(PYTEST) -m "slow and not long"

test-long: .venv/.test
	$(PYTEST) -m long

test-triton: .venv/.test
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(PYTEST) tests/gpu

# In the Python that has your GPU's torch, so that nothing is downloaded.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

test-nvfuser:
	bash .ci/nvfuser

test-cpu-only:
	bash .ci/cpu-only

test-interpreters:
	bash .ci/interpreters

test-arm:
	bash .ci/arm

test-windows:
	bash .ci/windows

test-installed:
	bash .ci/installed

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
