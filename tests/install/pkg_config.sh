#!/usr/bin/env bash
# Builds and runs a program with what pkg-config says of the library that is installed under $1.
set -euo pipefail
prefix=$1
program=$prefix/train_step

PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name lanewise.pc)")
export PKG_CONFIG_PATH
pkg-config --atleast-version 0.2 lanewise
"${CXX:-c++}" -std=c++20 "$(dirname "$0")/../../examples/cpp/train_step.cpp" -o "$program" \
  $(pkg-config --cflags --libs lanewise)
LD_LIBRARY_PATH=$(pkg-config --variable libdir lanewise) "$program"

test -f "$prefix/share/doc/lanewise/LICENSE" -a -f "$prefix/share/doc/lanewise/NOTICE"
