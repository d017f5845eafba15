// A matrix times a vector. The matrix is read only once, so packing it as gemm.h does would not
// pay.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_GEMV_H_
#define FANFOLD_KERNELS_CPU_MATMUL_GEMV_H_

#include <cstdint>

namespace fanfold::kernels::cpu {

// The arguments of y = a x. The matrix `a` is [n, k], and one of its strides is 1.
template <typename T>
struct Gemv {
  int64_t n, k;
  const T* a;
  int64_t a_row, a_column;
  const T* x;
  T* y;
};

struct GemvFunctions {
  void (*f32)(const Gemv<float>&);
  void (*f64)(const Gemv<double>&);
};

GemvFunctions ChooseGemv();

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_GEMV_H_
