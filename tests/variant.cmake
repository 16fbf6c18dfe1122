# The library again, with other sources in place of one, for tests alone. A program takes it
# instead of the real one if LD_LIBRARY_PATH names its folder.
function(add_variant name replaced)
  add_library(${name} SHARED ${ARGN} $<FILTER:$<TARGET_OBJECTS:lanewise>,EXCLUDE,${replaced}>)
  add_dependencies(${name} lanewise)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME lanewise)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE $<TARGET_PROPERTY:lanewise,LINK_LIBRARIES>)
  target_link_options(${name} PRIVATE $<TARGET_PROPERTY:lanewise,LINK_OPTIONS>)
endfunction()
