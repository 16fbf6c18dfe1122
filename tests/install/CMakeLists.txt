# A project of its own uses the installed package. `make test-install` tries the other ways.
if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME find_package COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    --test-command consumer)
  add_test(NAME pkg_config COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/pkg_config.sh ${prefix})
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(find_package pkg_config PROPERTIES FIXTURES_REQUIRED installed)
  set_tests_properties(pkg_config PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endif()

add_test(NAME fetch_highway
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/fetch_highway.sh ${HIGHWAY_INCLUDE_DIR})
