# Makes the library export only what its headers declare, through a version script.
#
# Hidden visibility cannot do it, since lanewise_internal exports the rest from the same objects.
# The names are read from the lines that clang-format leaves unindented, and
# tests/python/test_exports.py holds the result to what a compiler reads in the headers.

# lanewise::verify gives 8lanewise6verify.
function(mangle result)
  set(mangled "")
  string(REGEX MATCHALL "[^:;]+" names "${ARGN}")
  foreach(name ${names})
    string(LENGTH ${name} length)
    string(APPEND mangled ${length}${name})
  endforeach()
  set(${result} ${mangled} PARENT_SCOPE)
endfunction()

function(patterns_of header result)
  set(patterns "")
  set(scope "")
  file(READ ${header} text)
  # CMake's lists would split at a semicolon, and not split within brackets.
  string(REGEX REPLACE "[][;]" "@" text "${text}")
  string(REGEX MATCHALL "\n[^ /#\n][^\n]*" lines "${text}")
  foreach(line ${lines})
    if(line MATCHES "^\nnamespace ([a-z_:]+) {")
      list(APPEND scope ${CMAKE_MATCH_1})
    elseif(line MATCHES "^\n}  // namespace")
      list(POP_BACK scope)
    elseif(line MATCHES "^\n(class|struct) ([A-Za-z0-9]+) .*{")
      mangle(class ${scope} ${CMAKE_MATCH_2})
      # Methods and operators, constructors and destructors, but not the nested classes, which
      # begin with a capital. Then the virtual table and the type's information.
      foreach(member "[a-z]*" "[1-9][a-z]*" "[1-9][0-9][a-z]*" "[CD][0-2]*")
        list(APPEND patterns _ZN${class}${member} _ZNK${class}${member})
      endforeach()
      list(APPEND patterns "_ZT[VIS]N${class}E")
    elseif(line MATCHES "^[^(]* operator[^(]+\\(")
      mangle(namespace ${scope})
      list(APPEND patterns "_ZN${namespace}[a-z][a-zA-Z]E*")
    elseif(line MATCHES "^[^(=]*[ &*]([a-z_0-9]+)\\(")
      mangle(function ${scope} ${CMAKE_MATCH_1})
      # A B begins the tag of a function that returns a string.
      list(APPEND patterns _ZN${function}E* _ZN${function}B*)
    endif()
  endforeach()
  set(${result} ${patterns} PARENT_SCOPE)
endfunction()

set(exports "")
foreach(header ${headers})
  patterns_of(${header} patterns)
  list(APPEND exports ${patterns})
endforeach()
list(REMOVE_DUPLICATES exports)
list(JOIN exports ";\n    " exports)
set(script ${PROJECT_BINARY_DIR}/exports.map)
file(CONFIGURE OUTPUT ${script} CONTENT "{\n  global:\n    ${exports};\n  local: *;\n};\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
# Not among LINK_OPTIONS, which lanewise_internal shares.
set_target_properties(lanewise PROPERTIES
  LINK_FLAGS "\"-Wl,--version-script=${script}\"" LINK_DEPENDS ${script})
