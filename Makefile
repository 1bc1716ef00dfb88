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
	$(BIN)/pytest -n 2 -m slow tests/test_stress.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
