if(NOT METAL_CPP_INCLUDE_DIR)
  return()
endif()

find_package(GTest REQUIRED)
if(APPLE)
  add_executable(metal_tests host_test.cpp)
  target_include_directories(metal_tests SYSTEM PRIVATE ${METAL_CPP_INCLUDE_DIR})
  target_link_libraries(metal_tests PRIVATE lanewise GTest::gtest_main
    "-framework Foundation" "-framework Metal")
  add_test(NAME metal_tests COMMAND metal_tests)
  return()
endif()

# Elsewhere the same host code runs on a stand-in, in a library of the tests' own.
find_program(CLANG clang++)
if(NOT CLANG OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(built ${CMAKE_CURRENT_BINARY_DIR})
foreach(header CoreFoundation/CoreFoundation.h IOSurface/IOSurfaceRef.h TargetConditionals.h
    dispatch/dispatch.h mach/mach.h objc/message.h objc/runtime.h)
  file(CONFIGURE OUTPUT sdk/${header} CONTENT "#include \"${here}/stand_in/sdk.h\"\n")
endforeach()
file(MAKE_DIRECTORY ${built}/kernels)

# Only Clang reads metal-cpp, which has blocks. It is slow to read, so the back end is one unit.
function(compile_with_clang object source)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
    COMMAND ${CLANG} -std=c++20 -fblocks -fPIC -ffunction-sections -Wall -Wextra -Werror
            -isystem sdk -isystem ${METAL_CPP_INCLUDE_DIR} -I${PROJECT_SOURCE_DIR}/include
            -I${PROJECT_SOURCE_DIR}/src -MD -MF ${object}.d -c ${source} -o ${object})
endfunction()
list(TRANSFORM METAL_SOURCES REPLACE ".+" "#include \"backends/metal/\\0\"\n" OUTPUT_VARIABLE unit)
string(JOIN "" unit ${unit})
file(CONFIGURE OUTPUT back_end.cpp CONTENT ${unit})
compile_with_clang(back_end.o ${built}/back_end.cpp)
compile_with_clang(host_test.o ${here}/host_test.cpp)

add_variant(lanewise_metal metal/absent.cpp
  back_end.o stand_in/kernel.cpp stand_in/metal.cpp stand_in/object.cpp)
target_compile_definitions(lanewise_metal PRIVATE STAND_IN_CLANG="${CLANG}"
  STAND_IN_FOLDER="${here}/stand_in" STAND_IN_CACHE="${built}/kernels")
# metal-cpp defines functions that nothing calls, and that the stand-in cannot serve.
target_link_options(lanewise_metal PUBLIC LINKER:--gc-sections)

add_executable(metal_tests host_test.o)
target_link_libraries(metal_tests PRIVATE lanewise_metal GTest::gtest_main)
set_target_properties(metal_tests PROPERTIES LINKER_LANGUAGE CXX)
add_test(NAME metal_tests COMMAND metal_tests)

# The stand-in is the one device at hand whose addition flushes subnormals.
add_test(NAME groups_on_metal
  COMMAND lanewise_tests --gtest_filter=*Groups*/metal_0:*Backward*/metal_0:*Gradients*/metal_0)
set_tests_properties(groups_on_metal PROPERTIES
  ENVIRONMENT LD_LIBRARY_PATH=${built} FAIL_REGULAR_EXPRESSION "Running 0 tests")
