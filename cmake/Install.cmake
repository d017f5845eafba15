# Installs the programs, the protocol, and the client library as the CMake package `fanfold`.

include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)

if(FANFOLD_BUILD_TOOLS)
  install(TARGETS fanfold_cli fanfold-load)
endif()
if(TARGET fanfold-server)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  # Where the CUDA module is, built and installed. A path for the build alone would be padded with
  # an empty entry, which means the working directory.
  set_target_properties(fanfold-server PROPERTIES
    INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/${bin_to_lib}" BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS fanfold-server)
endif()
if(TARGET fanfold_cuda)
  install(TARGETS fanfold_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cuda)
endif()

# The client is a static library, so the ones that it links go with it.
install(TARGETS fanfold_client fanfold_wire fanfold_proto fanfold_lanes fanfold_base
        EXPORT fanfold)
install(DIRECTORY base/include/ client/cpp/include/ TYPE INCLUDE)
install(DIRECTORY proto/fanfold DESTINATION ${CMAKE_INSTALL_DATADIR}/fanfold/proto)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/fanfold RENAME copyright)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fanfold)
install(EXPORT fanfold NAMESPACE fanfold:: FILE fanfold-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fanfold-config-version.cmake
  COMPATIBILITY SameMinorVersion)
install(FILES cmake/fanfold-config.cmake ${PROJECT_BINARY_DIR}/fanfold-config-version.cmake
  DESTINATION ${package_dir})
