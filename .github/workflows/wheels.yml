# Builds a manylinux wheel for each Python, and checks it on the CPU and on a software Vulkan device.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    # Debian 12 has the oldest supported GCC, and glslang as static libraries.
    container: python:${{ matrix.python }}-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - name: Install
        run: |
          apt-get update
          apt-get install -y --no-install-recommends mesa-vulkan-drivers
          python -m pip install dist/*.whl
      - run: lanewise verify --quick --device cpu
      - run: lanewise verify --quick --device vulkan
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
