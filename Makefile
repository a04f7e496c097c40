MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin

.PHONY: serve test soak test-gpu lint format

serve: $(VENV)/.serve
	exec $(BIN)/yoke serve "$(MODEL)" $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not deadline" --dist loadfile
	$(BIN)/pytest -m deadline

# 20 minutes of every kind of request, while workers are killed and frozen. ARGS="--help" lists its options.
soak: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# It installs nothing, and runs on the torch and Triton that PYTHON has. docs/cuda.md lists what it needs.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	YOKE_TEST_GPU=1 $(PYTHON) -m pytest --confcutdir=tests/cuda tests/cuda --ignore=tests/cuda/hostside $(ARGS)
	$(PYTHON) benchmarks/gpu.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.test
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e ".[dev,ray]"
	touch $@ $(VENV)/.serve
