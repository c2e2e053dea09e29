PYTHON ?= python3
SEED ?= 1
BIN := .venv/bin
READY := .venv/.ready

.PHONY: fuzz test lint bench docs

# Fuzzes the default set of real kernels for a minute.
fuzz: $(READY)
	$(BIN)/tilefuzz run --time 60 --seed $(SEED)

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Reproduces the figures in docs/results.md.
bench: $(READY)
	$(BIN)/python benchmarks/false_alarms.py
	$(BIN)/python benchmarks/detection.py

docs: $(READY)
	$(BIN)/python -m tilefuzz.fuzz.reference > docs/reference.md

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("tilefuzz needs Python 3.11 or later. Name one with make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
