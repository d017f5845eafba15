# Makes Debian packages of what Install.cmake installs: `fanfold`, and `fanfold-cuda` if that module
# is built.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Fanfold authors")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_STRIP_FILES ON)
# Directories would otherwise follow the builder's umask.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
# Left to find a lone component itself, CPack would ignore that component's settings.
set(CPACK_COMPONENTS_ALL main)
if(TARGET fanfold_cuda)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
endif()
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME fanfold)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The server, the command-line tools and the C++ client library.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
# What fanfold-config.cmake looks for. A host that only runs the programs can leave them out.
set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS
  "libabsl-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev, protobuf-compiler-grpc")

# The driver, cuBLAS and NVRTC come from outside Debian, under names that vary, so the server looks
# for them when it starts.
set(CPACK_DEBIAN_CUDA_PACKAGE_NAME fanfold-cuda)
set(CPACK_DEBIAN_CUDA_DESCRIPTION
  "The CUDA device. It needs NVIDIA's driver, and cuBLAS and NVRTC ${CUDAToolkit_VERSION_MAJOR}.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "fanfold (= ${PROJECT_VERSION})")

include(CPack)
