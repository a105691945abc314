# Each target does its own set-up in $(VENV). ARGS goes to the demo, to pytest or to the comparison.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: demo test lint bench
# Two installs must not write to the environment at once.
.NOTPARALLEL:

demo: $(VENV)/base.stamp
	$(BIN)/python -m tilery.demo $(ARGS)

test: $(VENV)/test.stamp
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.training

$(VENV)/venv.stamp:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/base.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --editable .
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --editable ".[test]"
	touch $@

# OpenVINO brings a package that reports usage, and works without it.
$(VENV)/bench.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --editable ".[bench]"
	$(PIP) uninstall --yes openvino-telemetry
	touch $@
