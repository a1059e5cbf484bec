PYTHON ?= python3
BIN := .venv/bin

.PHONY: build lint

.venv/.ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

build: .venv/.ready
	PATH="$(CURDIR)/$(BIN):$$PATH" pip install -q --no-build-isolation -Cbuild-dir=build/release .

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find cext -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy
