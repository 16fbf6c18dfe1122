add_executable(hip_compile compile.cpp)
target_link_libraries(hip_compile PRIVATE lanewise_internal)

# HIP's NVIDIA platform, for a machine with an NVIDIA GPU: docs/hip.md.
option(LANEWISE_HIP_ON_NVIDIA "Build the tests' HIP runtime for NVIDIA GPUs" OFF)
if(NOT LANEWISE_HIP_ON_NVIDIA)
  return()
endif()

find_package(CUDAToolkit 13 REQUIRED)
find_path(HIP_INCLUDE_DIR hip/nvidia_detail/nvidia_hiprtc.h REQUIRED)
add_library(amdhip64 SHARED nvidia_platform.cpp)
target_include_directories(amdhip64 SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
target_include_directories(amdhip64 PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(amdhip64 PRIVATE CUDA::cudart_static CUDA::cuda_driver CUDA::nvrtc)
set_target_properties(amdhip64 PROPERTIES LIBRARY_OUTPUT_DIRECTORY lib)
add_custom_command(TARGET amdhip64 POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libamdhip64.so lib/libhiprtc.so)

add_variant(lanewise_hip registry.cpp as_cuda.cpp)
