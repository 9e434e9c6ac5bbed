PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# A new folder each time, so the demo can be run again.
demo: .venv/.installed
	$(BIN)/python example/orders.py runs/demo-data
	$(BIN)/python train.py example/demo.yaml --run_dir runs/demo-$(shell date +%Y%m%d-%H%M%S)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps trl==1.20.0  # the tests read only its chat templates
	touch $@
