# Sets HIGHWAY_INCLUDE_DIR to Highway's headers: those installed, or else a release that is fetched.
set(release 1.0.3)
set(sha256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
set(LANEWISE_HIGHWAY_URL https://github.com/google/highway/archive/refs/tags/${release}.tar.gz
  CACHE STRING "Where to fetch Highway's release if it is not installed")

find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h)
if(HIGHWAY_INCLUDE_DIR)
  return()
endif()

# FetchContent would end on a failed download with a message of its own.
set(archive ${PROJECT_BINARY_DIR}/highway.tar.gz)
message(STATUS "Fetching Highway ${release}")
file(DOWNLOAD ${LANEWISE_HIGHWAY_URL} ${archive} STATUS status INACTIVITY_TIMEOUT 30 TIMEOUT 120)
list(POP_FRONT status failed cause)
if(NOT failed)
  file(SHA256 ${archive} found)
  set(cause "its SHA-256 is ${found}, but that of Highway ${release} is ${sha256}")
endif()
if(failed OR NOT found STREQUAL sha256)
  message(FATAL_ERROR
    "Highway is not installed, and could not be fetched from ${LANEWISE_HIGHWAY_URL}: ${cause}\n"
    "Install libhwy-dev (Debian, Ubuntu), highway-devel (Fedora), highway (Homebrew) or libhwy "
    "(conda-forge).")
endif()

file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR})
set_property(CACHE HIGHWAY_INCLUDE_DIR PROPERTY VALUE ${PROJECT_BINARY_DIR}/highway-${release})
