cmake_minimum_required(VERSION 3.22)
file(STRINGS python/lanewise/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version ${version})
project(lanewise VERSION ${version} LANGUAGES CXX)

option(LANEWISE_PYTHON "Build the Python module" OFF)
option(LANEWISE_TESTS "Build the C++ tests and examples" OFF)
option(LANEWISE_TOOLS "Build the verifier and the benchmarks into the library" ON)
if(NOT LANEWISE_TOOLS AND (LANEWISE_PYTHON OR LANEWISE_TESTS))
  message(FATAL_ERROR "LANEWISE_PYTHON and LANEWISE_TESTS need LANEWISE_TOOLS")
endif()
# Not an option, which would also change the default of a project that includes this one.
if(NOT DEFINED BUILD_SHARED_LIBS)
  set(BUILD_SHARED_LIBS ON)
endif()

# Also within a project that names no type, where this holds for our folders alone.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A contracted multiply and add would give other bits than the same graph gives on a GPU.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-semantic-interposition)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
include(cmake/highway.cmake)
include(cmake/internal.cmake)
include(cmake/precompiled.cmake)

file(GLOB sources CONFIGURE_DEPENDS
  src/core/*.cpp src/ir/*.cpp src/trace/*.cpp src/autodiff/*.cpp src/schedule/*.cpp src/plan/*.cpp
  src/codegen/*.cpp src/ops/*.cpp src/formats/*.cpp src/optim/*.cpp src/tools/*/*.cpp
  src/backends/*.cpp src/backends/cpu/*.cpp src/backends/cuda/*.cpp
  src/backends/cuda_hip/*.cpp src/backends/hip/*.cpp)
file(GLOB headers CONFIGURE_DEPENDS include/lanewise/*.h)
if(NOT LANEWISE_TOOLS)
  list(FILTER sources EXCLUDE REGEX "/src/tools/[^/]+/[^/]+$")
  list(FILTER headers EXCLUDE REGEX "/(verify|catalogue)\\.h$")
endif()
add_library(lanewise ${sources})
# A minor version keeps programs compiling, but may change the layout of a struct.
set_target_properties(lanewise PROPERTIES POSITION_INDEPENDENT_CODE ON VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_library(lanewise::lanewise ALIAS lanewise)
target_compile_features(lanewise PUBLIC cxx_std_20)
target_include_directories(lanewise
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src ${HIGHWAY_INCLUDE_DIR})
# Flags and not Threads::Threads, which the user of a static library would have to find again.
target_link_libraries(lanewise PRIVATE ${CMAKE_THREAD_LIBS_INIT} ${CMAKE_DL_LIBS})
precompile(lanewise)
# The interpreter's plain loops are left to the vectorizer.
file(GLOB vectorized src/backends/cpu/primitives.cpp src/backends/cpu/folds.cpp
  src/backends/cpu/*interpreter.cpp src/backends/cpu/machine.cpp src/backends/cpu/tile.cpp
  src/tools/verify/*.cpp)
set_source_files_properties(${vectorized} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
set_property(SOURCE src/backends/cpu/primitives.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-trapping-math)
set_property(SOURCE src/backends/cpu/primitives.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON)
# GCC interleaves the long chains of several vectors only when asked.
set_source_files_properties(src/backends/cpu/functions.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
if(NOT APPLE)
  target_link_options(lanewise PRIVATE LINKER:-Bsymbolic-functions)
endif()
if(BUILD_SHARED_LIBS AND NOT APPLE)
  include(cmake/exports.cmake)
endif()

add_subdirectory(src/backends/metal)
add_subdirectory(src/backends/vulkan)

if(LANEWISE_PYTHON OR LANEWISE_TESTS)
  link_internal(lanewise_internal $<TARGET_OBJECTS:lanewise>)
endif()

if(LANEWISE_PYTHON)
  add_subdirectory(python)
endif()

add_subdirectory(src/backends/sycl)

if(LANEWISE_TESTS)
  enable_testing()
  # No test uses the user's cache of kernels.
  file(CONFIGURE OUTPUT CTestCustom.cmake CONTENT "set(ENV{LANEWISE_CACHE} off)\n")
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/install)
  add_subdirectory(tests/hip)
  add_subdirectory(tests/metal)
  add_subdirectory(examples/cpp)
  add_subdirectory(examples/cuda)
  if(LANEWISE_HAS_VULKAN)
    add_subdirectory(tests/vulkan)
    add_subdirectory(examples/vulkan)
  endif()
endif()

if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
