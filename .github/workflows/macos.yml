# Builds for macOS with Apple's compilers, and checks the Metal back end on the runner's GPU.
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
      - run: brew install highway googletest ninja
      - name: Install
        run: python -m pip install . mlx-metal
      - run: lanewise devices
      - run: lanewise verify --quick --device cpu
      - run: lanewise verify --quick --device metal
      - name: PyTorch's mps tensors
        env:
          LANEWISE_TEST_DEVICES: metal:0
        run: |
          python -m pip install torch pytest
          python -m pytest -q -o pythonpath= tests/python/test_mps.py
      - name: The caller's queue and buffers
        env:
          MTL_DEBUG_LAYER: "1"
        run: |
          packages=$(python -c 'import site; print(site.getsitepackages()[0])')
          cmake -B build -G Ninja -DLANEWISE_TESTS=ON -DCMAKE_PREFIX_PATH="$packages"
          cmake --build build --target metal_tests
          build/tests/metal/metal_tests
