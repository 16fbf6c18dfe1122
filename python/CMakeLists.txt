find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# The wheel apache-tvm-ffi has DLPack's header; Debian's is too old.
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${Python_SITEARCH} PATH_SUFFIXES tvm_ffi/include
  DOC "The folder of dlpack/dlpack.h, version 1.3 or later" REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_core PRIVATE lanewise_internal)
precompile(_core <nanobind/nanobind.h>)

# The build runs the module to write its stub, as nanobind's own stub generator does.
function(write_stub path)
  add_custom_command(TARGET _core POST_BUILD VERBATIM COMMAND ${Python_EXECUTABLE} -B
    ${CMAKE_CURRENT_SOURCE_DIR}/write_stub.py $<TARGET_FILE:_core> ${path})
  set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS
    ${CMAKE_CURRENT_SOURCE_DIR}/write_stub.py ${CMAKE_CURRENT_SOURCE_DIR}/lanewise/__init__.py)
endfunction()

if(SKBUILD)
  set_target_properties(_core lanewise_internal PROPERTIES
    INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  install(TARGETS _core lanewise_internal LIBRARY DESTINATION lanewise)
  if(NOT CMAKE_CROSSCOMPILING)
    write_stub(${CMAKE_CURRENT_BINARY_DIR}/__init__.pyi)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/__init__.pyi DESTINATION lanewise)
  endif()
else()
  set(LANEWISE_PACKAGE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/lanewise CACHE PATH
    "Where the module goes: beside the Python sources, so that the checkout can be imported")
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${LANEWISE_PACKAGE_DIR} BUILD_RPATH_USE_ORIGIN ON)
  # A sanitizer's build goes elsewhere, and a plain Python cannot load it.
  if(LANEWISE_PACKAGE_DIR STREQUAL ${CMAKE_CURRENT_SOURCE_DIR}/lanewise)
    write_stub(${LANEWISE_PACKAGE_DIR}/__init__.pyi)
  endif()
endif()
