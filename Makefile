PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	@$(BIN)/sparkcf demo --output out/demo --overwrite

test: lint
	$(BIN)/pytest -q -ra --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	@test -x "$$JAVA_HOME/bin/java" || command -v java >/dev/null || \
		{ echo "sparkcf needs Java 17: install it with 'apt install openjdk-17-jre-headless' or 'brew install openjdk@17'." >&2; exit 2; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		{ echo "sparkcf needs Python 3.15: name it as in 'make PYTHON=python3.15'." >&2; exit 2; }
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable '.[dev]'
	@touch $@
