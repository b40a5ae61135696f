PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint chaos bench bench-features histories

demo: .venv/.base
	$(BIN)/onceward demo

test: lint
	$(BIN)/pytest -n 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p onceward
	$(BIN)/mypy worker.py starter.py examples bench/compare.py
	$(BIN)/lint-imports --no-cache

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos.run --runs 1000 --faults 100 $(ARGS)

bench: .venv/.dev
	$(BIN)/pip install --quiet uv
	PATH="$(CURDIR)/$(BIN):$$PATH" bench/setup.sh
	$(BIN)/python -m bench.compare $(ARGS)

bench-features: .venv/.dev
	$(BIN)/python -m bench.features $(ARGS)

# Saves only the paths that have no history yet: the old ones stand for runs in flight.
histories: .venv/.dev
	SAVE_HISTORIES=1 $(BIN)/pytest tests/test_replay.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ .venv/.base
