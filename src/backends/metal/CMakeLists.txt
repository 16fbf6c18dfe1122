# Apple's wheel mlx-metal has a copy.
find_path(METAL_CPP_INCLUDE_DIR Metal/Metal.hpp PATH_SUFFIXES metal-cpp mlx/include/metal_cpp
  DOC "The folder of Apple's metal-cpp")

set(METAL_SOURCES api.cpp calls.cpp memory.cpp runtime.cpp CACHE INTERNAL "")

target_sources(lanewise PRIVATE dialect.cpp)
if(APPLE AND METAL_CPP_INCLUDE_DIR)
  target_sources(lanewise PRIVATE ${METAL_SOURCES})
  target_include_directories(lanewise SYSTEM PRIVATE ${METAL_CPP_INCLUDE_DIR})
  target_link_libraries(lanewise PRIVATE "-framework Foundation" "-framework Metal")
else()
  target_sources(lanewise PRIVATE absent.cpp)
endif()
