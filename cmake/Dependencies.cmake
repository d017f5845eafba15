# Every dependency is a system package; scripts/build installs them on Debian.

# Each of these macros takes the Debian packages that provide a dependency, and notes them if it
# is missing. One error at the end then names all that is missing.
macro(fanfold_need_package name debian_packages)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    string(APPEND missing "  ${name} (on Debian: ${debian_packages}) ${${name}_NOT_FOUND_MESSAGE}\n")
  endif()
endmacro()

macro(fanfold_need_header variable header debian_packages)
  find_path(${variable} ${header})
  if(NOT ${variable})
    string(APPEND missing "  ${header} (on Debian: ${debian_packages})\n")
  endif()
endmacro()

set(missing "")
find_package(Threads REQUIRED)
fanfold_need_package(absl libabsl-dev CONFIG)
fanfold_need_package(Protobuf "libprotobuf-dev protobuf-compiler")
fanfold_need_package(OpenSSL libssl-dev)
fanfold_need_package(gRPC "libgrpc++-dev protobuf-compiler-grpc" CONFIG)
fanfold_need_header(FANFOLD_ASIO_INCLUDE_DIR asio.hpp libasio-dev)

if(FANFOLD_BUILD_TOOLS OR FANFOLD_BUILD_SERVER)
  fanfold_need_package(CLI11 libcli11-dev CONFIG)
  fanfold_need_package(nlohmann_json nlohmann-json3-dev CONFIG)
  fanfold_need_package(ZLIB zlib1g-dev)
endif()

if(FANFOLD_BUILD_TOOLS)
  fanfold_need_package(civetweb libcivetweb-dev CONFIG)
  # Debian's CMake package for libzip fails unless three unrelated programs are installed.
  fanfold_need_header(FANFOLD_ZIP_INCLUDE_DIR zip.h libzip-dev)
  find_library(FANFOLD_ZIP_LIBRARY zip)
  add_library(fanfold_zip UNKNOWN IMPORTED)
  set_target_properties(fanfold_zip PROPERTIES
    IMPORTED_LOCATION ${FANFOLD_ZIP_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${FANFOLD_ZIP_INCLUDE_DIR})
endif()

if(FANFOLD_BUILD_SERVER)
  fanfold_need_package(hwy libhwy-dev CONFIG)
  fanfold_need_package(TBB libtbb-dev CONFIG)
  fanfold_need_package(spdlog libspdlog-dev CONFIG)
  fanfold_need_package(prometheus-cpp prometheus-cpp-dev CONFIG)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    fanfold_need_package(xbyak libxbyak-dev CONFIG)
  endif()
  # Optional. -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON leaves it out.
  if(NOT CMAKE_CROSSCOMPILING)
    # For a project that requires 3.25, CMake 3.25.1 marks nvToolsExt as deprecated, and fails where
    # the toolkit no longer has that library.
    set(required_cmake ${CMAKE_MINIMUM_REQUIRED_VERSION})
    set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
    find_package(CUDAToolkit 12)
    set(CMAKE_MINIMUM_REQUIRED_VERSION ${required_cmake})
  endif()
endif()

if(FANFOLD_BUILD_TESTS)
  fanfold_need_package(GTest "libgtest-dev libgmock-dev" CONFIG)
  fanfold_need_package(benchmark libbenchmark-dev CONFIG)
  fanfold_need_package(rapidcheck librapidcheck-dev CONFIG)
endif()

if(missing)
  message(FATAL_ERROR "Fanfold needs these, and CMake did not find them:\n${missing}"
                      "Install them, or add their prefix to CMAKE_PREFIX_PATH.")
endif()
