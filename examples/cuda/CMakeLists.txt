# The library needs no nvcc; only this example does.
find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_NVCC_EXECUTABLE OR CUDAToolkit_VERSION VERSION_LESS 12)
  return()
endif()

# A command rather than CMake's CUDA language, so that the project's C++ flags stay out of it.
set(source ${CMAKE_CURRENT_SOURCE_DIR}/verify_intrinsics.cu)
add_custom_command(OUTPUT verify_intrinsics.o
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -arch=sm_80 -Xcompiler -fPIC
          -I${PROJECT_SOURCE_DIR}/include -c ${source} -o verify_intrinsics.o
  DEPENDS ${source} ${PROJECT_SOURCE_DIR}/include/lanewise/verify.h)
add_executable(verify_intrinsics verify_intrinsics.o)
target_link_libraries(verify_intrinsics PRIVATE lanewise CUDA::cudart_static)
set_target_properties(verify_intrinsics PROPERTIES LINKER_LANGUAGE CXX BUILD_RPATH_USE_ORIGIN ON)
