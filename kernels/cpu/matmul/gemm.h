// The matrix product on one block.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_
#define FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_

#include <cstdint>

namespace fanfold::kernels::cpu {

// The limits of one call: kGemmBlock for m and n, and kGemmDepth for k.
inline constexpr int64_t kGemmBlock = 512;
inline constexpr int64_t kGemmDepth = 256;

// This many columns of b are packed at a time, so that they stay in L2. The workspace also has room
// for all of a, padded.
inline constexpr int64_t kGemmPanel = 256;
inline constexpr int64_t kGemmWorkspace = (kGemmPanel + 2 * kGemmBlock) * kGemmDepth;

// The arguments of c = a b, or of c += a b. Each operand has a row stride and a column stride.
template <typename T>
struct Gemm {
  int64_t m, n, k;
  const T* a;
  int64_t a_row, a_column;
  const T* b;
  int64_t b_row, b_column;
  T* c;
  int64_t c_row;
  bool accumulate;
  T* workspace;  // kGemmWorkspace elements, aligned to 64 bytes.
};

struct GemmFunctions {
  void (*f32)(const Gemm<float>&);
  void (*f64)(const Gemm<double>&);
};

GemmFunctions ChooseGemm();

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_
