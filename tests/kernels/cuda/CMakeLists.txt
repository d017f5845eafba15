fanfold_library(fanfold_host_kernel
  SOURCES host_grid.cc host_kernel.cc
  PUBLIC fanfold_cuda_codegen
  PRIVATE ${CMAKE_DL_LIBS})
# It changes how the system's headers are read.
set_source_files_properties(host_grid.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(fanfold_host_kernel PRIVATE
  FANFOLD_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  FANFOLD_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  FANFOLD_HOST_KERNEL_DIR="${CMAKE_CURRENT_BINARY_DIR}/host_kernels")

# Only the tests of NVRTC need the toolkit.
fanfold_test(cuda_codegen_test
  SOURCES host_kernel_test.cc lower_test.cc skeletons_test.cc
  LIBRARIES fanfold_host_kernel fanfold_kernel_testing)
if(TARGET fanfold_cuda_nvrtc)
  target_sources(cuda_codegen_test PRIVATE cubin_cache_test.cc nvrtc_test.cc)
  target_link_libraries(cuda_codegen_test PRIVATE fanfold_cuda_nvrtc)
endif()
