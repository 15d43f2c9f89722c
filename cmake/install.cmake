# `cmake --install` gives the static library, its headers, and a package for find_package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilewright)
install(TARGETS tilewright EXPORT tilewright INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tilewright TYPE INCLUDE)
install(EXPORT tilewright NAMESPACE tilewright:: FILE tilewright-targets.cmake
        DESTINATION ${package_dir})

configure_file(cmake/tilewright-config.cmake.in tilewright-config.cmake @ONLY)
# Whatever works with one release works with every later one.
write_basic_package_version_file(tilewright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilewright-config.cmake
              ${PROJECT_BINARY_DIR}/tilewright-config-version.cmake DESTINATION ${package_dir})
