// The headers that a launch's source may include, built into the program.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_HEADERS_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_HEADERS_H_

#include <span>

namespace fanfold::kernels::cuda {

struct Header {
  const char* name;  // As an #include spells it.
  const char* text;
};

std::span<const Header> Headers();

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_HEADERS_H_
