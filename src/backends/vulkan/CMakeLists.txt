# Adds the Vulkan back end where Vulkan's headers and glslang are found. The loader is not linked.
# A Mac has Metal, so there it must be asked for.
string(COMPARE NOTEQUAL ${CMAKE_SYSTEM_NAME} Darwin by_default)
option(LANEWISE_VULKAN "Build the Vulkan back end, if its headers are found" ${by_default})

find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
find_path(GLSLANG_INCLUDE_DIR glslang/Public/resource_limits_c.h HINTS $ENV{VULKAN_SDK}/include)
# glslang's own CMake package insists on its programs, and its set of libraries changes with time.
set(glslang_libraries)
foreach(name glslang glslang-default-resource-limits SPIRV MachineIndependent GenericCodeGen
        OGLCompiler OSDependent SPIRV-Tools-opt SPIRV-Tools)
  find_library(GLSLANG_${name} NAMES lib${name}.a ${name} HINTS $ENV{VULKAN_SDK}/lib)
  if(GLSLANG_${name})
    list(APPEND glslang_libraries ${GLSLANG_${name}})
  endif()
endforeach()

set(sources api.cpp compiler.cpp interface.cpp memory.cpp queue.cpp runtime.cpp)

target_sources(lanewise PRIVATE dialect.cpp)
if(LANEWISE_VULKAN AND VULKAN_INCLUDE_DIR AND GLSLANG_INCLUDE_DIR AND GLSLANG_glslang)
  set(LANEWISE_HAS_VULKAN ON PARENT_SCOPE)
  target_sources(lanewise PRIVATE ${sources})
  set_property(SOURCE ${sources} TARGET_DIRECTORY lanewise APPEND PROPERTY
    INCLUDE_DIRECTORIES ${VULKAN_INCLUDE_DIR} ${GLSLANG_INCLUDE_DIR})
  if(APPLE)
    target_link_libraries(lanewise PRIVATE ${glslang_libraries})
  else()
    # Hidden, because drivers and layers bring glslang and SPIRV-Tools of their own.
    target_link_libraries(lanewise PRIVATE -Wl,--start-group ${glslang_libraries} -Wl,--end-group)
    target_link_options(lanewise PRIVATE LINKER:--exclude-libs,ALL)
  endif()
else()
  target_sources(lanewise PRIVATE absent.cpp)
  message(STATUS "No Vulkan back end: it needs LANEWISE_VULKAN, Vulkan's headers and glslang 12 or later")
endif()
