add_executable(sycl_queue_test queue_test.cpp)
target_link_libraries(sycl_queue_test PRIVATE lanewise sycl_runtime GTest::gtest_main)
target_compile_options(sycl_queue_test PRIVATE -O0)
add_dependencies(sycl_queue_test lanewise_sycl)
set_target_properties(sycl_queue_test PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME sycl_queue_test COMMAND sycl_queue_test)

# `make test` turns Intel's vectorizer off, but users have it on.
add_test(NAME groups_on_vectorized_sycl
  COMMAND lanewise_tests --gtest_filter=*Groups*/sycl_0:*Gradients*/sycl_0)
set_tests_properties(groups_on_vectorized_sycl PROPERTIES
  ENVIRONMENT CL_CONFIG_USE_VECTORIZER=true FAIL_REGULAR_EXPRESSION "Running 0 tests")
