find_package(GTest REQUIRED)
find_package(CUDAToolkit QUIET)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(lanewise_tests ${tests})
target_include_directories(lanewise_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(lanewise_tests PRIVATE lanewise_internal GTest::gtest_main Threads::Threads)
set_target_properties(lanewise_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME lanewise_tests COMMAND lanewise_tests)

# It replaces malloc, so it is a program of its own, and not one for a sanitizer.
if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_executable(lanewise_allocations allocations.cpp)
  target_include_directories(lanewise_allocations PRIVATE ${PROJECT_SOURCE_DIR}/examples/cpp)
  target_link_libraries(lanewise_allocations PRIVATE lanewise GTest::gtest_main)
  set_target_properties(lanewise_allocations PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
  add_test(NAME lanewise_allocations COMMAND lanewise_allocations)
endif()

if(TARGET lanewise_sycl)
  add_subdirectory(sycl)
endif()
