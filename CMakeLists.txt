cmake_minimum_required(VERSION 3.25)
project(fanfold VERSION 0.1.0 LANGUAGES C CXX)

option(FANFOLD_BUILD_SERVER "Build the kernels and the server, not only the client" ${PROJECT_IS_TOP_LEVEL})
option(FANFOLD_BUILD_TESTS "Build the tests and benchmarks" OFF)
option(FANFOLD_WERROR "Treat warnings as errors" OFF)

include(GNUInstallDirs)
include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(client)
if(FANFOLD_BUILD_SERVER)
  add_subdirectory(kernels)
  add_subdirectory(server)
endif()
if(FANFOLD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
