# Every dependency is a system package; scripts/build installs them on Debian.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_path(FANFOLD_ASIO_INCLUDE_DIR asio.hpp REQUIRED)

if(FANFOLD_BUILD_TOOLS OR FANFOLD_BUILD_SERVER)
  find_package(CLI11 CONFIG REQUIRED)
  find_package(nlohmann_json CONFIG REQUIRED)
  find_package(ZLIB REQUIRED)
endif()

if(FANFOLD_BUILD_TOOLS)
  find_package(civetweb CONFIG REQUIRED)
  # Debian's CMake package for libzip fails unless three unrelated programs are installed.
  find_library(FANFOLD_ZIP_LIBRARY zip REQUIRED)
  find_path(FANFOLD_ZIP_INCLUDE_DIR zip.h REQUIRED)
  add_library(fanfold_zip UNKNOWN IMPORTED)
  set_target_properties(fanfold_zip PROPERTIES
    IMPORTED_LOCATION ${FANFOLD_ZIP_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${FANFOLD_ZIP_INCLUDE_DIR})
endif()

if(FANFOLD_BUILD_SERVER)
  find_package(hwy CONFIG REQUIRED)
  find_package(TBB CONFIG REQUIRED)
  find_package(spdlog CONFIG REQUIRED)
  find_package(prometheus-cpp CONFIG REQUIRED)
  find_path(FANFOLD_GRPC_PROTO_DIR grpc/health/v1/health.proto PATHS /usr/share/grpc-proto REQUIRED)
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
  find_package(GTest CONFIG REQUIRED)
  find_package(benchmark CONFIG REQUIRED)
  find_package(rapidcheck CONFIG REQUIRED)
endif()
