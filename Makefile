# Each target makes the virtualenv that it needs. PYTHON must be 3.15 or newer.
PYTHON ?= $(shell for p in python3 python3.15; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && { echo $$p; break; }; done)
BIN := .venv/bin
# Without cached bytecode, each worker spends ten seconds compiling the tests again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses logical
BENCH := $(BIN)/python tests/benchmarks

.PHONY: demo test test-fast lint docs bench

demo: .venv/.has-all
	$(BIN)/codex-api demo

test: .venv/.has-dev
	$(PYTEST) --dist loadfile $(ARGS)

test-fast: .venv/.has-dev
	$(PYTEST) --dist worksteal --ignore tests/e2e \
		-m 'not (slow or subprocess or sandbox or docker or postgres or browser or agent_cli)' $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-dev
	$(BIN)/python tests/support/generate_reference.py

bench: .venv/.has-dev .venv-peers/bin/mitmdump .venv-peers/bin/ccusage
	$(BENCH)/relay.py --mitmdump .venv-peers/bin/mitmdump
	$(BENCH)/history.py --ccusage .venv-peers/bin/ccusage
	$(BENCH)/admissions.py
	$(BENCH)/commands.py
	$(BENCH)/badge.py
	$(BENCH)/dashboard.py
	$(BENCH)/start.py

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.15 or newer is needed. Install it, or set PYTHON."; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

.venv-peers/bin/mitmdump: | $(BIN)/python
	$(BIN)/python -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet mitmproxy

# Its native binary, without the npm launcher's start-up.
.venv-peers/bin/ccusage: .venv-peers/bin/mitmdump
	npm install --silent --ignore-scripts --prefix .venv-peers ccusage@20.0.24
	install .venv-peers/node_modules/@ccusage/ccusage-*/bin/ccusage $@
