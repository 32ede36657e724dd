PYTHON ?= python3
VENV ?= .venv
RESOLUTION ?= highest

export PATH := $(abspath $(VENV))/bin:$(PATH):$(CURDIR)/.tools/bin
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
WORKERS := tests/hosts/workers

.PHONY: demo test lint programs bench chaos sweep matrix

demo: $(VENV)/.installed
	@$(BIN)/python examples/demo.py

test: lint programs $(WORKERS)/node_modules
	$(BIN)/pytest --quiet

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed-dev
	@sh tests/get-programs.sh redis-server
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.installed-dev
	@sh tests/get-programs.sh redis-server
	$(BIN)/python -m tests.chaos

sweep: $(VENV)/.installed-dev
	$(BIN)/python -m tests.schedule.sweep

# Each Python must be on PATH.
matrix:
	$(MAKE) test VENV=.venv-oldest PYTHON=python3.11 RESOLUTION=lowest-direct
	$(MAKE) test VENV=.venv-3.12 PYTHON=python3.12
	$(MAKE) test VENV=.venv-3.13 PYTHON=python3.13

programs:
	@sh tests/get-programs.sh redis-server valkey-server initdb pgbouncer nginx chromium npm git ps openssl systemd-analyze

$(WORKERS)/node_modules: $(WORKERS)/package-lock.json | programs
	cd $(WORKERS) && npm ci --silent --ignore-scripts
	@touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

# The library's own dependencies come first, so that RESOLUTION applies to them alone.
$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --resolution $(RESOLUTION) --editable . --requirements pyproject.toml --all-extras
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable > $(VENV)/kept.txt
	$(INSTALL) --group dev --constraints $(VENV)/kept.txt
	@touch $@
