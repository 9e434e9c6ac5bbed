PYTHON ?= python3
BIN := .venv/bin
# A new folder each time, so the demo can be run again.
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
PIP := $(BIN)/pip install --quiet --no-compile
MARKS := not slow
LOWEST := .venv-lowest/bin

.PHONY: demo test test-slow test-gpu test-matrix test-lowest lint

demo: .venv/.installed
	$(BIN)/python example/orders.py runs/demo-data
	$(BIN)/python train.py example/demo.yaml --run_dir $(DEMO_RUN)
	$(BIN)/finetune eval $(DEMO_RUN) --show 3

test: .venv/.installed-dev .venv/older-peft
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "$(MARKS)"

test-slow:
	$(MAKE) test MARKS=slow

# Side by side, as most of their time is spent compiling.
test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m gpu -n 4

# Too long for CI: every family and kind of tokenizer in llama.cpp, and the slowest compile.
test-matrix: .venv/.installed-dev
	bash .ci/install-llama-cpp
	$(BIN)/python -m pytest -q -m matrix -n 2

# A training, a resume and an export, with the oldest versions that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	$(LOWEST)/python example/orders.py runs/demo-data
	$(LOWEST)/python train.py example/demo.yaml --run_dir $(DEMO_RUN) --no_eval --max_steps 1
	$(LOWEST)/python train.py example/demo.yaml --run_dir $(DEMO_RUN) --no_eval --max_steps 2
	$(LOWEST)/python -m finetune export $(DEMO_RUN) $(DEMO_RUN)/merged

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	mkdir -p .mypy_cache/path/finetune && ln -sfn ../../../model .mypy_cache/path/finetune/model
	$(BIN)/mypy

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements.txt -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(PIP) -r requirements.txt -r requirements-dev.txt
	$(PIP) --no-deps trl==1.20.0  # an oracle; requirements-dev.txt has what it needs
	touch $@

# Beside the pinned one: the tests load our adapters in both.
.venv/older-peft: | .venv/.installed-dev
	$(PIP) --no-deps --target $@ peft==0.20.0

.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	$(LOWEST)/python tests/lowest.py > .venv-lowest/requirements.txt
	$(LOWEST)/pip install --quiet --no-compile -r .venv-lowest/requirements.txt
	touch $@
