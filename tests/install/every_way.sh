#!/usr/bin/env bash
# Installs the wheel and the sdist in dist/, and the last commit, outside the checkout. Each must
# take a training step. Then a CMake project fetches that commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$root/python/lanewise/__init__.py")
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"

"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

pip install "$root"/dist/lanewise-"$version"-*manylinux*.whl
for device in cpu vulkan; do
  venv/bin/lanewise verify --quick --device $device cast/float32/bfloat16 | tail -n 1
done
package=$(echo venv/lib/*/site-packages/lanewise)
test -f "$package/py.typed" -a -f "$package/_core.pyi" -a -f "$package/__init__.pyi"
test -f "$package-$version.dist-info/licenses/NOTICE"
if ldd "$package"/_core.*.so | grep -Ev 'liblanewise|lib(stdc\+\+|gcc_s|c|m|dl|pthread)\.so|linux'; then
  echo "The wheel needs more than the C++ runtime" && exit 1
fi
for torch in 'torch==2.10.*' torch; do
  pip install --no-compile --upgrade "$torch"
  venv/bin/python "$root/tests/install/one_step.py"
done

for source in "$root/dist/lanewise-$version.tar.gz" "git+file://$root@$(git -C "$root" rev-parse HEAD)"; do
  pip uninstall --yes lanewise
  pip install --no-cache-dir "$source"
  venv/bin/python "$root/tests/install/one_step.py"
done

cmake -S "$root/tests/install/consumer" -B fetched -G Ninja --log-level=WARNING \
  -DREPOSITORY="$root" -DCOMMIT="$(git -C "$root" rev-parse HEAD)"
cmake --build fetched --target consumer
fetched/consumer
