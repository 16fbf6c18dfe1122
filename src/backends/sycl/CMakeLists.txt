# The library always has the dialect and the runtime. Only the module needs SYCL.
target_sources(lanewise PRIVATE api.cpp dialect.cpp memory.cpp runtime.cpp)

option(LANEWISE_SYCL "Build the SYCL module if Intel's SYCL runtime is found" ON)
if(NOT LANEWISE_SYCL)
  return()
endif()

# Python's own runtime comes first, since that is the one that PyTorch loads.
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(sys.prefix)"
    OUTPUT_VARIABLE python_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_path(LANEWISE_SYCL_ROOT include/sycl/ext/oneapi/experimental/raw_kernel_arg.hpp
  HINTS ${python_prefix} ENV VIRTUAL_ENV ENV CMPLR_ROOT ENV CONDA_PREFIX
  PATHS ${CMAKE_PREFIX_PATH} /usr/local /usr
  DOC "The folder with include/sycl and lib/libsycl.so")
if(NOT EXISTS ${LANEWISE_SYCL_ROOT}/lib/libsycl.so)
  message(STATUS "No SYCL runtime was found, so there will be no sycl devices")
  return()
endif()

add_library(sycl_runtime INTERFACE)
target_include_directories(sycl_runtime SYSTEM INTERFACE ${LANEWISE_SYCL_ROOT}/include)
target_link_libraries(sycl_runtime INTERFACE ${LANEWISE_SYCL_ROOT}/lib/libsycl.so)
target_compile_definitions(sycl_runtime INTERFACE
  CL_TARGET_OPENCL_VERSION=300 SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)

# It serves every form of the library, so it links none, and takes two objects that keep no state.
add_library(lanewise_sycl MODULE module.cpp
  "$<FILTER:$<TARGET_OBJECTS:lanewise>,INCLUDE,/src/(backends/disk_cache|core/library).cpp>")
add_dependencies(lanewise_sycl lanewise)
target_include_directories(lanewise_sycl PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lanewise_sycl PRIVATE sycl_runtime ${CMAKE_DL_LIBS})
# It lies beside the library, which looks for it there.
set_target_properties(lanewise_sycl PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON
  INSTALL_RPATH ${LANEWISE_SYCL_ROOT}/lib)
if(TARGET _core)
  add_dependencies(_core lanewise_sycl)
endif()
if(SKBUILD)
  install(TARGETS lanewise_sycl LIBRARY DESTINATION lanewise)
else()
  install(TARGETS lanewise_sycl LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
