PYTHON ?= python$(file <.python-version)
BIN := .venv/bin

.PHONY: install demo test test-full test-gpu lint bench

install: .venv/.core

demo: .venv/.core
	$(BIN)/python -m project.train recipe=simclr/demo

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-full: test
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# With QUINTET_TEST_DEVICE=cpu, tests/gpu runs on a CPU with tiny networks.
test-gpu: .venv/.dev
	$(BIN)/python -m pytest -m gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[all,$*]"
	touch $@
