# Kernels are compiled at run time, so the text of all that they include is built in.
set(device kernels/cuda/codegen/device)
set(entries "")
foreach(path base/float16.h base/include/fanfold/dtype.h kernels/common/arithmetic.h
             kernels/core/primitive.h kernels/core/scalar.h ${device}/common.h ${device}/map.h
             ${device}/matmul.h ${device}/pack.h ${device}/reduce.h ${device}/rows.h
             ${device}/scan.h ${device}/sparse.h ${device}/standard.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${path})
  file(READ ${PROJECT_SOURCE_DIR}/${path} text)
  string(REPLACE base/include/ "" name ${path})
  string(APPEND entries "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
foreach(name array bit cmath cstddef cstdint limits string_view type_traits utility)
  string(APPEND entries "{\"${name}\", R\"(#include \"${device}/standard.h\")\"},\n")
endforeach()
configure_file(headers.cc.in headers.cc @ONLY)

fanfold_library(fanfold_cuda_codegen
  SOURCES fused.cc launch_writer.cc layout.cc lower.cc matmul.cc operations.cc pass_printer.cc
          row_printer.cc scan.cc sparse.cc
          ${CMAKE_CURRENT_BINARY_DIR}/headers.cc
  PUBLIC fanfold_core)

if(TARGET CUDA::nvrtc)
  fanfold_library(fanfold_cuda_nvrtc
    SOURCES cubin_cache.cc nvrtc.cc
    PUBLIC fanfold_cuda_codegen absl::flat_hash_map
    PRIVATE CUDA::nvrtc ${CMAKE_DL_LIBS})
endif()
