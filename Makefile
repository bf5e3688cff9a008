PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# A command to run the tests under. Those that start Ray need one that cuts off the network.
SANDBOX ?=
# Arguments for pytest, such as a folder. With none, every test runs.
TESTS ?=
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
TESTED := ".[dev,lpips,optim,parquet,ray,tensorboard,text]"
OLDEST ?= .venv/oldest
DEVICE ?= cuda
MODEL_FILES := config.json tokenizer.json tokenizer_config.json vocab.json merges.txt model.safetensors

.PHONY: demo models test test-quick test-oldest test-cuda bench-cuda lint docs

demo: .venv/.installed
	$(SANDBOX) $(BIN)/metamonkey demo

# The tests never download. Those that need distilgpt2 skip until this has fetched it.
models: .venv/.installed-dev
	$(BIN)/python -c 'import huggingface_hub as hub; [hub.hf_hub_download("distilbert/distilgpt2", file) for file in "$(MODEL_FILES)".split()]'

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(SANDBOX) $(BIN)/python $(PYTEST) $(TESTS)

# Every seam's contract, and the first test of each other file that is not marked `slow`.
test-quick: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(SANDBOX) $(BIN)/python $(PYTEST) --quick $(TESTS)

# All the tests, on the oldest version of each dependency that pyproject.toml admits.
test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(SANDBOX) $(OLDEST)/bin/python $(PYTEST) $(TESTS)

# The tests that compare a device with the CPU. This and the next stop if it cannot be used.
test-cuda: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(SANDBOX) $(BIN)/python -m pytest --device=$(DEVICE) -m device $(TESTS)

bench-cuda: .venv/.installed-bench
	$(BIN)/python benchmarks/device_speed.py --device $(DEVICE)
	$(BIN)/python benchmarks/maml_speed.py --device $(DEVICE)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and its reference, in build/site. A warning, such as a broken link, is an error.
docs: .venv/.installed-docs
	NO_MKDOCS_2_WARNING=1 PATH="$(abspath $(BIN)):$$PATH" $(SANDBOX) $(BIN)/mkdocs build --strict

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("MetaMonkey needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $(TESTED)
	touch $@ .venv/.installed

.venv/.installed-docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[docs]"
	touch $@ .venv/.installed

.venv/.installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@ .venv/.installed

$(OLDEST)/bin/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 13) or sys.exit("The oldest versions have wheels for Python 3.11 and 3.12. Name one: make test-oldest PYTHON=python3.11")'
	$(PYTHON) -m venv $(OLDEST)

$(OLDEST)/.installed: pyproject.toml tests/floors.py | $(OLDEST)/bin/python
	$(OLDEST)/bin/python tests/floors.py > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --constraint $(OLDEST)/floors.txt --editable $(TESTED)
	touch $@
