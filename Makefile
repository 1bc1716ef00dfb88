PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint stress

demo: .venv/installed
	$(BIN)/moeroute demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -m slow

stress: .venv/installed
	$(BIN)/pytest -n 2 -m slow tests/ops/test_stress.py tests/hf/test_hf_load_fuzz.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The CPU kernels on aarch64, with sdot and then without. It needs Debian, with qemu-user.
ARM_PYTEST := tests/arm/run.sh .arm $(abspath $(BIN)/python)
ARM_TESTS := tests/arm/cases.py tests/ops/test_quantized_products.py
.PHONY: test-arm

test-arm: .arm/installed
	$(ARM_PYTEST) $(ARM_TESTS) -k 'not (reference or triton or one_graph or any_shape)'
	NUMBA_CPU_NAME=generic $(ARM_PYTEST) $(ARM_TESTS) -k 'sdot or (decoded_exactly and cpu)'

.arm/installed: tests/arm/install.sh .venv/installed
	tests/arm/install.sh .arm $(BIN)/python
	touch $@

# These two take any Python that has the dependencies: make test-gpu GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python
GPU_SETUP := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed)
GPU_RUN := PYTHONPATH="$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))" $(GPU_PYTHON)
.PHONY: test-gpu bench-gpu

test-gpu: $(GPU_SETUP)
	$(GPU_RUN) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	OMP_NUM_THREADS=1 $(GPU_RUN) -m pytest -n auto --maxprocesses 16 --dist worksteal \
		-m '' -k '(triton or cuda or gpu) and not test_triton_compile and (not slow or beyond_32_bits)' $(ARGS)

bench-gpu: $(GPU_SETUP)
	$(GPU_RUN) benchmarks/gpu.py $(ARGS)
