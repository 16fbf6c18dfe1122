#!/usr/bin/env bash
# Runs the PyTorch tests on the checkout's module, with the oldest PyTorch, Transformers and
# Accelerate that python/lanewise/_versions.py accepts. Then the PyTorch before that must be refused.
set -euo pipefail
cd "$(dirname "$0")/../.."
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
export PYTHONPATH=python LANEWISE_TEST_DEVICES=cpu

"${PYTHON:-python3}" -m venv "$away"
python=$away/bin/python
install() { "$python" -m pip --quiet --disable-pip-version-check install --no-compile "$@"; }

oldest=$("$python" -c 'from lanewise._versions import OLDEST
print(*(f"{name}~={version}.0" for name, version in OLDEST.items()))')
install $oldest numpy ml_dtypes pytest cloudpickle expecttest lightning jax
"$python" -m pytest -q --capture=sys \
  tests/python/test_{autograd*,dlpack,tensors,torch_*,trainers,versions}.py

install 'torch~=2.9.0'
"$python" tests/install/too_old.py
