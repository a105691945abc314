# Each target does its own set-up in $(VENV). ARGS goes to the program that it runs.
PYTHON ?= python3
PYTHONS ?= $(PYTHON)
VENV ?= .venv
BIN := $(VENV)/bin
# The benchmarks need another release of PyTorch than the tests do.
BENCH := $(VENV)/bench
PIP := $(BIN)/python -m pip --disable-pip-version-check
# The tests start many interpreters. Bytecode is written at first use, and not for all of PyTorch at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test browser-test install-test lint bench
# Two installs must not write to the environment at once.
.NOTPARALLEL:

demo: $(VENV)/base.stamp
	$(BIN)/python -m tilery.demo $(ARGS)

lab: $(VENV)/lab.stamp
	JUPYTER_PREFER_ENV_PATH=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m jupyterlab --ip=127.0.0.1 \
		--LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate \
		--ServerApp.root_dir=notebooks $(ARGS) notebooks/01-first-graph.ipynb

test: $(VENV)/test.stamp
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# It needs Chromium on PATH.
browser-test: $(VENV)/test.stamp
	$(BIN)/python -m pytest tests/in_browser.py $(ARGS)

# PYTHONS lists the interpreters to install into.
install-test: $(VENV)/test.stamp
	PYTHONS="$(PYTHONS)" $(BIN)/python -m pytest tests/installing.py $(ARGS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCH)/bench.stamp
	$(BENCH)/bin/python -m benchmarks $(ARGS)
	$(BENCH)/bin/python -m benchmarks.layers
	$(BENCH)/bin/python -m benchmarks.custom_kernels
	$(BENCH)/bin/python -m benchmarks.narrow_errors
	$(BENCH)/bin/python -m benchmarks.quantizing
	$(BENCH)/bin/python -m benchmarks.whole_models
	$(BENCH)/bin/python -m benchmarks.overheads
	$(BENCH)/bin/python -m benchmarks.weights
	$(BENCH)/bin/python -m benchmarks.training
	$(BENCH)/bin/python -m benchmarks.limits

$(VENV)/venv.stamp:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/base.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --editable .
	touch $@

$(VENV)/lab.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --editable ".[lab]"
	touch $@

$(VENV)/test.stamp: pyproject.toml | $(VENV)/venv.stamp
	$(PIP) install --no-compile --editable ".[test]"
	touch $@

# OpenVINO brings a package that reports usage, and works without it.
$(BENCH)/bench.stamp: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip --disable-pip-version-check install --editable ".[bench]"
	$(BENCH)/bin/python -m pip --disable-pip-version-check uninstall --yes openvino-telemetry
	touch $@
