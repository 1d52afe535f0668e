PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmark

demo: $(VENV)/.installed
	$(BIN)/mlflow-xai demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.speed

$(VENV)/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(VENV)

# pip would compile every module of every library, on one core, and the demo imports few of them.
$(VENV)/.installed: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --no-compile --editable .
	touch $@

# The tests start many processes, so here all is compiled, on every core. A few libraries ship files that cannot be.
$(VENV)/.installed-dev: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --no-compile --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@ $(VENV)/.installed
