#!/usr/bin/env bash
# Configures as on a machine without Highway. An archive of the headers in $1 stands for the release.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"

release=highway-$(sed -n 's/^set(release \(.*\))/\1/p' "$root/cmake/highway.cmake")
mkdir "$release" && cp -r "$1/hwy" "$release" && tar -czf local.tar.gz "$release"

configure() {
  cmake -S "$1" -B "$2" -DCMAKE_FIND_ROOT_PATH="$away/nothing" \
    -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY -DLANEWISE_HIGHWAY_URL="file://$away/$3" >log 2>&1
}
refuses() {
  if configure "$root" refused "$1"; then echo "$1 was accepted" && exit 1; fi
  cat log
  tr -s ' \n' ' ' <log | grep -q "$2.* Install libhwy-dev"
  test ! -e "refused/$release"
}
refuses absent.tar.gz "could not be fetched from file://$away/absent.tar.gz"
refuses local.tar.gz "its SHA-256 is"

# The same code, with this archive's hash pinned. The second time it must not fetch again.
mkdir pinned
{
  echo 'cmake_minimum_required(VERSION 3.22)'
  echo 'project(pinned NONE)'
  sed "s/^set(sha256 .*/set(sha256 $(cmake -E sha256sum local.tar.gz | cut -c -64))/" \
    "$root/cmake/highway.cmake"
} >pinned/CMakeLists.txt
configure pinned accepted local.tar.gz
configure pinned accepted absent.tar.gz
diff -r "$1/hwy" "$(sed -n 's/^HIGHWAY_INCLUDE_DIR:PATH=//p' accepted/CMakeCache.txt)/hwy"
