fanfold_library(fanfold_cuda_loader SOURCES load.cc PUBLIC fanfold_core PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(codegen)

if(NOT TARGET CUDA::cuda_driver OR NOT TARGET CUDA::cublas OR NOT TARGET CUDA::nvrtc)
  message(STATUS "No CUDA toolkit with cuBLAS and NVRTC: libfanfold_cuda.so is left out")
  return()
endif()

add_library(fanfold_cuda MODULE
  batch_memory.cc batch_runner.cc blas.cc card_memory.cc context.cc cuda_device.cc executable.cc
  gemm_plan.cc modules.cc stream.cc)
# The driver comes first, so that loading fails at once on a machine without one.
target_link_libraries(fanfold_cuda PRIVATE
  CUDA::cuda_driver fanfold_cuda_nvrtc fanfold_cuda_codegen fanfold_core CUDA::cublas)
target_link_options(fanfold_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined
  LINKER:--as-needed LINKER:-z,lazy)
set_target_properties(fanfold_cuda PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR} BUILD_WITH_INSTALL_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
