PYTHON ?= python3
BIN := .venv/bin
# Of the many modules that are installed, only those that get imported are compiled, and kept.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint docs benchmarks

demo: .venv/demo
	$(BIN)/covary demo

test: .venv/ready
	$(PYTEST) -m "not slow" --ignore tests/device

# The other tests: those of accuracy over whole fits, and those that need PyTorch's 5 GB.
test-slow: .venv/torch
	$(PYTEST) -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build --strict

# Name some to run only those: make benchmarks ONLY="exact_fit prediction"
benchmarks: .venv/peers .venv/py314/ready
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

.venv/demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --editable ".[demo]"
	touch $@

.venv/ready: .venv/demo
	$(PIP) --editable ".[dask,demo,optuna]" --group dev
	touch $@

.venv/torch: .venv/ready
	$(PIP) torch
	touch $@

.venv/peers .venv/docs: .venv/ready
	$(PIP) --group $(@F)
	touch $@

# Peers that have no build for Python 3.15 run in a subprocess. pyenv finds 3.14 by the variable.
.venv/py314/ready: .venv/ready
	PYENV_VERSION=3.14 python3.14 -m venv .venv/py314
	$(BIN)/python -m pip --python .venv/py314 install --quiet --group peers-py314
	touch $@
