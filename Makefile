PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
BOX2D := .venv/.box2d

.PHONY: install quickstart test test-all lint

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# virtualhome's own pins no longer install, and its executor needs none of them.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[alfworld,crafter,rllib,supertuxkart,dev]"
	$(BIN)/pip install --no-deps virtualhome==2.3.0
	touch $@

# For the racing tutorial. It is built from source, with a swig that it doesn't ask for.
$(BOX2D): $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install -c constraints.txt --no-build-isolation box2d-py
	touch $@

quickstart: install
	$(BIN)/wormi run quickstart --out runs/quickstart

# Two processes share the cores, so a waiting thread must sleep, not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-all: test $(BOX2D)
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
