# `make tune` and `make test` each set up what they need in .venv.
PYTHON ?= python3
STUDY ?= configs/quickstart.toml
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install tune report test lint test-oldest-triton

tune: .venv/.installed
	$(BIN)/tmabench tune $(STUDY)

report: .venv/.installed
	$(BIN)/tmabench report results/local --out report.html

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What depends on Triton's compiler or its ptxas, again on the oldest Triton that we support.
test-oldest-triton: export PYTHONPATH := $(CURDIR)/.venv/oldest-triton
test-oldest-triton: .venv/.installed-dev .venv/oldest-triton/triton
	$(BIN)/python -c "import triton; assert triton.__version__ == '3.6.0', triton.__version__"
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 \
		$(wildcard tests/toolchain tests/ptx tests/kernels tests/emulator tests/jobs/test_emulate*)

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: set PYTHON')"
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements-dev.txt | $(BIN)/python
	@echo "Installing Torch and tmabench into .venv. The first time, this takes some minutes."
	$(PIP) -r requirements-dev.txt
	$(PIP) -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) -e ".[dev]"
	touch $@

.venv/oldest-triton/triton: | $(BIN)/python
	$(PIP) --no-deps --target .venv/oldest-triton triton==3.6.0
