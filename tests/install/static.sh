#!/usr/bin/env bash
# Builds a static library without the tools in the folder $1, installs it, and links programs to it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
prefix=$away/prefix

cmake -S "$here/../.." -B "$1" -G Ninja --log-level=WARNING -DBUILD_SHARED_LIBS=OFF \
  -DLANEWISE_TOOLS=OFF -DCMAKE_INSTALL_LIBDIR=lib
cmake --build "$1"
cmake --install "$1" --prefix "$prefix" >/dev/null

nm -C --defined-only "$prefix/lib/liblanewise.a" >"$away/symbols"
if grep -E 'lanewise::(verify|bench)::' "$away/symbols" ||
  find "$prefix" -name 'liblanewise.so*' -o -name verify.h | grep .; then
  echo "More than the static library was built" && exit 1
fi

cmake -S "$here/consumer" -B "$away/consumer" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$prefix"
cmake --build "$away/consumer"
"$away/consumer/consumer"
bash "$here/pkg_config.sh" "$prefix"

# This one runs glslang, which the library leaves to the program's link.
"${CXX:-c++}" -std=c++20 "$here/../../examples/vulkan/quantized.cpp" -o "$away/quantized" \
  $(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs lanewise) -lvulkan
"$away/quantized"
