# The library's objects linked again, with every symbol exported. The Python module and the tests of
# internals link lanewise_internal in place of lanewise: a process with both has the state twice.
function(link_internal name objects)
  add_library(${name} SHARED ${objects} ${ARGN})
  add_dependencies(${name} lanewise)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME lanewise_internal LINKER_LANGUAGE CXX)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE $<TARGET_PROPERTY:lanewise,LINK_LIBRARIES>)
  target_link_options(${name} PRIVATE $<TARGET_PROPERTY:lanewise,LINK_OPTIONS>)
endfunction()

# lanewise_internal with other sources in place of one, for tests alone. A program takes it instead
# of the real one if LD_LIBRARY_PATH names its folder.
function(add_variant name replaced)
  link_internal(${name} $<FILTER:$<TARGET_OBJECTS:lanewise>,EXCLUDE,${replaced}> ${ARGN})
endfunction()
