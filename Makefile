PYTHON ?= python3
BIN := .venv/bin
BENCH_BIN := .venv-bench/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint bench torture

run: .venv/.installed
	$(BIN)/surefoot demo $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports
	$(BIN)/surefoot check surefoot.sample.app:app --snapshot tests/openapi/sample.openapi.json

bench: .venv-bench/.installed
	$(BENCH_BIN)/python -m benchmarks $(ARGS)

torture: .venv/.installed-dev
	$(BIN)/python -m tests.torture $(ARGS)

# The target is pip, not python: a venv that failed half-way has the one but not the other.
$(BIN)/pip $(BENCH_BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Surefoot needs Python 3.11 or later: set PYTHON to one.")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed

# The peers get a venv of their own, so that they cannot constrain what the tests run against.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt | $(BENCH_BIN)/pip
	$(BENCH_BIN)/python $(PIP_INSTALL) --editable '.[postgres,redis]' --requirement benchmarks/requirements.txt
	@touch $@
