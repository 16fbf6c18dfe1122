# Precompiles the standard library. A build with the tests goes without, so that it shows a missing
# include, and so does one through ccache, which would cache nothing.
function(precompile target)
  if(NOT LANEWISE_TESTS AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${ARGN} <algorithm> <array> <atomic> <cmath> <functional>
      <map> <memory> <mutex> <numeric> <optional> <span> <sstream> <string> <variant> <vector>)
  endif()
endfunction()
