// Eigen's matrix product on one block, built once for each instruction set.

#ifndef FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_
#define FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_

#include <cstddef>
#include <cstdint>

namespace fanfold::kernels::cpu {

// The limits of one call: kGemmBlock for m and n, and kGemmDepth for k.
inline constexpr int64_t kGemmBlock = 512;
inline constexpr int64_t kGemmDepth = 256;

// Eigen packs this many columns of b at a time, and all of a.
inline constexpr int64_t kGemmPanel = 144;
inline constexpr int64_t kGemmWorkspace = (kGemmBlock + kGemmPanel) * kGemmDepth;

// The arguments of c += a b. Each operand has a row stride and a column stride, of which one is 1.
template <typename T>
struct Gemm {
  int64_t m, n, k;
  const T* a;
  int64_t a_row, a_column;
  const T* b;
  int64_t b_row, b_column;
  T* c;
  int64_t c_row;
  T* workspace;  // kGemmWorkspace elements, aligned to 64 bytes.
};

struct GemmFunctions {
  void (*f32)(const Gemm<float>&);
  void (*f64)(const Gemm<double>&);
};

// The AVX builds exist on x86-64 only. Call one only if the machine has its instructions.
GemmFunctions BaselineGemm();
GemmFunctions Avx2Gemm();
GemmFunctions Avx512Gemm();

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_MATMUL_GEMM_H_
