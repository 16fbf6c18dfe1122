# Installs the library with its headers and licences, for CMake's find_package and for pkg-config.
include(CMakePackageConfigHelpers)

install(TARGETS lanewise EXPORT lanewise)
install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lanewise)
install(FILES LICENSE NOTICE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/lanewise)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lanewise)
write_basic_package_version_file(lanewise-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT lanewise NAMESPACE lanewise:: FILE lanewise-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/lanewise-config-version.cmake DESTINATION ${package_dir})

# Only one kind of library is installed, so what a static one needs is not left to --static.
set(libraries "")
if(NOT BUILD_SHARED_LIBS)
  get_target_property(libraries lanewise LINK_LIBRARIES)
  # CMake marks the entries that came from another folder.
  list(FILTER libraries EXCLUDE REGEX "^::@")
  list(TRANSFORM libraries PREPEND -l REGEX "^[a-z]+$")
  list(JOIN libraries " " libraries)
endif()
# Its paths are relative, since `cmake --install --prefix` chooses the prefix after this has run.
file(RELATIVE_PATH to_headers
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT lanewise.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@to_headers@

Name: lanewise
Description: Kernels over one tensor or ten thousand, with the same bits on every device
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -llanewise @libraries@
]])
install(FILES ${PROJECT_BINARY_DIR}/lanewise.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
