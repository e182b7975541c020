PYTHON ?= python3
BIN := .venv/bin
BENCH_BIN := .venv-bench/bin
TOOLS_BIN := .venv-tools/bin
DOCS_BIN := .venv-docs/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
UV := $(TOOLS_BIN)/uv --quiet --system-certs
CORE_TESTS := tests/web tests/idempotency tests/test_footprint.py tests/sample/test_writes.py \
	tests/openapi/test_document.py tests/operations/test_lifecycle.py \
	tests/rest/test_conditional.py tests/rest/test_patch.py \
	tests/rest/pagination/test_pages.py tests/rest/pagination/test_types.py \
	tests/ratelimit/test_redis.py tests/ratelimit/test_routes.py

.PHONY: run test test-oldest test-neighbours lint docs bench torture

run: .venv/.installed
	$(BIN)/surefoot demo $(ARGS)

test: .venv/.installed-dev $(BIN)/openapi-python-client
	$(BIN)/python -m pytest $(if $(CI),-n 2,-n 3 -m 'not long') $(ARGS)

# The test of a missing bucket needs moto, which this environment lacks.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest -n 2 $(or $(ARGS),$(CORE_TESTS) -k 'not pgbouncer and not missing_bucket')

test-neighbours: .venv-neighbours/.installed
	.venv-neighbours/bin/python -m pytest -n 2 $(or $(ARGS),tests/neighbours)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports
	$(BIN)/surefoot check surefoot.sample.app:app --snapshot tests/sample/openapi.json

docs: .venv-docs/.installed
	$(DOCS_BIN)/mkdocs build --strict

bench: .venv-bench/.installed
	$(BENCH_BIN)/python -m benchmarks $(ARGS)

torture: .venv/.installed-dev
	$(BIN)/python -m tests.torture $(ARGS)

# The target is pip, not python: a venv that failed half-way has the one but not the other.
$(BIN)/pip $(BENCH_BIN)/pip $(TOOLS_BIN)/pip $(DOCS_BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Surefoot needs Python 3.11 or later: set PYTHON to one.")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable '.[postgres,sample]'
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/.installed

$(TOOLS_BIN)/uv: | $(TOOLS_BIN)/pip
	$(TOOLS_BIN)/python $(PIP_INSTALL) uv

# Installed apart, as it would hold httpx back.
$(BIN)/openapi-python-client: | $(BIN)/pip $(TOOLS_BIN)/pip
	$(TOOLS_BIN)/python $(PIP_INSTALL) openapi-python-client
	ln -sf ../../$(TOOLS_BIN)/openapi-python-client $@

# The floors are resolved first and alone, so that no test tool can raise one.
.venv-oldest/.installed: pyproject.toml | $(TOOLS_BIN)/uv
	$(UV) venv --clear --python $(TOOLS_BIN)/python $(@D)
	$(UV) pip compile --python $(@D) --resolution lowest-direct --no-deps --no-strip-extras --extra all pyproject.toml --output-file $(@D)/floors.txt
	$(UV) pip install --python $(@D) --requirement $(@D)/floors.txt --editable '.[test]'
	@touch $@

# The neighbours come first and are then held, so that a downgrade for Surefoot's sake is an error.
.venv-neighbours/.installed: pyproject.toml tests/neighbours/requirements.txt | $(TOOLS_BIN)/uv
	$(UV) venv --clear --python $(TOOLS_BIN)/python $(@D)
	$(UV) pip compile --python $(@D) tests/neighbours/requirements.txt --output-file $(@D)/theirs.txt
	$(UV) pip install --python $(@D) --requirement $(@D)/theirs.txt --editable '.[all,test]'
	@touch $@

# mkdocstrings reads the source without importing it, so this venv does not need Surefoot.
.venv-docs/.installed: docs/requirements.txt | $(DOCS_BIN)/pip
	$(DOCS_BIN)/python $(PIP_INSTALL) --requirement docs/requirements.txt
	@touch $@

# The peers get a venv of their own, so that they cannot constrain what the tests run against.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt | $(BENCH_BIN)/pip
	$(BENCH_BIN)/python $(PIP_INSTALL) --editable '.[postgres,redis,sample]' --requirement benchmarks/requirements.txt
	@touch $@
