cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(lanewise GIT_REPOSITORY ${REPOSITORY} GIT_TAG ${COMMIT})
  FetchContent_MakeAvailable(lanewise)
else()
  find_package(lanewise 0.1 REQUIRED)
endif()

add_executable(consumer ../../../examples/cpp/train_step.cpp)
target_link_libraries(consumer PRIVATE lanewise::lanewise)
