PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmarks gpu

demo: $(VENV)/recipes.installed
	$(BIN)/fused-peft finetune --output runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(VENV)/dev.installed $(VENV)/triton-3.6
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmarks: $(VENV)/benchmarks.installed
	$(BIN)/python -m benchmarks steps layers one-off cost

# Installs nothing, so that it runs on a GPU machine with no network: it uses $(PYTHON) as it is.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

$(VENV)/%.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

# The compile test also runs on the oldest supported Triton, whose code generation differs.
$(VENV)/triton-3.6: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ triton==3.6.0

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
