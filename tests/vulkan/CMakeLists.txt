find_package(GTest REQUIRED)
find_package(Vulkan REQUIRED)
add_executable(vulkan_tests vulkan_test.cpp)
target_include_directories(vulkan_tests PRIVATE ${PROJECT_SOURCE_DIR}/examples/vulkan)
target_compile_options(vulkan_tests PRIVATE -O0)
target_link_libraries(vulkan_tests PRIVATE lanewise Vulkan::Vulkan GTest::gtest_main)
set_target_properties(vulkan_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME vulkan_tests COMMAND vulkan_tests)

# For `make test-compilers`.
add_executable(vulkan_compile EXCLUDE_FROM_ALL compile.cpp)
target_include_directories(vulkan_compile PRIVATE ${PROJECT_SOURCE_DIR}/src ${Vulkan_INCLUDE_DIRS})
target_link_libraries(vulkan_compile PRIVATE lanewise)
