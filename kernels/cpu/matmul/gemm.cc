// Compiled once for each instruction set, with FANFOLD_GEMM naming the function, and with Eigen's
// namespace renamed so that the builds share no symbol.

#include "kernels/cpu/matmul/gemm.h"

#include <Eigen/Core>

namespace fanfold::kernels::cpu {
namespace {

// Eigen's own blocking follows the machine's caches, and allocates.
template <typename T>
struct FixedBlocking : Eigen::internal::level3_blocking<T, T> {
  explicit FixedBlocking(T* workspace) {
    this->m_mc = kGemmPanel;
    this->m_nc = kGemmBlock;
    this->m_kc = kGemmDepth;
    this->m_blockA = workspace;
    this->m_blockB = workspace + kGemmPanel * kGemmDepth;
  }
};

// Eigen writes column-major results, so this computes c^T = b^T a^T.
template <typename T, bool kRowMajorA, bool kRowMajorB>
void MultiplyTransposed(const Gemm<T>& g) {
  constexpr int kLeft = kRowMajorB ? Eigen::ColMajor : Eigen::RowMajor;
  constexpr int kRight = kRowMajorA ? Eigen::ColMajor : Eigen::RowMajor;
  FixedBlocking<T> blocking(g.workspace);
  Eigen::internal::general_matrix_matrix_product<Eigen::Index, T, kLeft, false, T, kRight, false,
                                                 Eigen::ColMajor, 1>::run(g.n, g.m, g.k, g.b,
                                                                          kRowMajorB ? g.b_row
                                                                                     : g.b_column,
                                                                          g.a,
                                                                          kRowMajorA ? g.a_row
                                                                                     : g.a_column,
                                                                          g.c, 1, g.c_row, T{1},
                                                                          blocking);
}

template <typename T>
void Multiply(const Gemm<T>& g) {
  if (g.a_column == 1)
    return g.b_column == 1 ? MultiplyTransposed<T, true, true>(g)
                           : MultiplyTransposed<T, true, false>(g);
  return g.b_column == 1 ? MultiplyTransposed<T, false, true>(g)
                         : MultiplyTransposed<T, false, false>(g);
}

}  // namespace

GemmFunctions FANFOLD_GEMM() { return {Multiply<float>, Multiply<double>}; }

}  // namespace fanfold::kernels::cpu
