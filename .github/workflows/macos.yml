# The only place where Tilery's Metal source meets Apple's compiler.
# These Macs have a virtual GPU with no SIMD-group matrices, so they run the basic kernels.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: make .venv/test.stamp PYTHON=python
      - name: Self-test on the GPU
        run: .venv/bin/tilery doctor --target metal
      - name: Tests
        if: ${{ !cancelled() }}
        run: make test PYTHON=python ARGS=--thorough
