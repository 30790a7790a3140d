PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile
PROTOS := $(wildcard protos/fourstroke/v1/*.proto)
PROTOC = PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I protos $(PROTOS) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

.PHONY: serve test test-all test-gpu soak lint format stubs check-stubs

serve: $(VENV)/.run  ## Start the server; pass a model and flags as ARGS="..."
	@exec $(BIN)/fourstroke serve $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.eval
	$(PYTEST) $(ARGS)

soak: $(VENV)/.dev  ## Kill a random process 100 times under load
	$(BIN)/python -m tests.recovery.soak $(ARGS)

test-gpu:  ## Test and time the kernels on a GPU; needs only torch, triton, numpy and pytest
	PYTHONPATH=tests/.typing $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: $(VENV)/.dev  ## Regenerate services/v1 from protos/
	$(call PROTOC,tests/.typing)

check-stubs: $(VENV)/.dev
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,$$fresh) && \
	diff -r -x __pycache__ -x __init__.py "$$fresh/fourstroke/v1" services/v1 || \
	{ echo "The stubs do not match the protos: run 'make stubs'."; exit 1; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fourstroke needs Python 3.11 or newer; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	@touch $@ $(VENV)/.run

$(VENV)/.eval: $(VENV)/.dev
	$(BIN)/python -m pip install -e ".[dev,eval]"
	@touch $@
