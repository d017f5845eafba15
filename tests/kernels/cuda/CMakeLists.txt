fanfold_library(fanfold_host_kernel
  SOURCES host_grid.cc host_kernel.cc
  PUBLIC fanfold_cuda_codegen
  PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(fanfold_host_kernel PRIVATE
  FANFOLD_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  FANFOLD_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  FANFOLD_HOST_KERNEL_DIR="${CMAKE_CURRENT_BINARY_DIR}/host_kernels")
