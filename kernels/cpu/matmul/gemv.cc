// The loops of a matrix times a vector. Both read the matrix in four distant places at once.

#include "kernels/cpu/matmul/gemv.h"

#include <algorithm>

#include "kernels/cpu/simd/reductions.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/gemv.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// Computes the dot products of S rows, which start at `row` and lie `gap` rows apart.
template <int S, typename T>
HWY_INLINE void DotRows(const Gemv<T>& g, int64_t row, int64_t gap) {
  const Tag<T> d;
  const int64_t lanes = hn::Lanes(d);
  const T* a = g.a + row * g.a_row;
  hn::Vec<Tag<T>> sums[S][2];
  for (auto& sum : sums) sum[0] = sum[1] = hn::Zero(d);
  int64_t p = 0;
  for (; p + 2 * lanes <= g.k; p += 2 * lanes) {
    for (int half = 0; half < 2; ++half) {
      const int64_t at = p + half * lanes;
      const auto x = hn::LoadU(d, g.x + at);
      for (int s = 0; s < S; ++s)
        sums[s][half] = hn::MulAdd(hn::LoadU(d, a + s * gap * g.a_row + at), x, sums[s][half]);
    }
  }
  for (int s = 0; s < S; ++s) {
    T sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(sums[s][0], sums[s][1])));
    for (int64_t i = 0; i < 2 * lanes && p + i < g.k; ++i)
      sum += a[s * gap * g.a_row + p + i] * g.x[p + i];
    g.y[row + s * gap] = sum;
  }
}

// Adds to y the multiples of S columns, which start at `column` and lie `gap` columns apart.
template <int S, typename T>
HWY_INLINE void AddColumns(const Gemv<T> g, int64_t column, int64_t gap) {
  const Tag<T> d;
  const int64_t lanes = hn::Lanes(d);
  const T* a = g.a + column * g.a_column;
  T x[S];
  for (int s = 0; s < S; ++s) x[s] = g.x[column + s * gap];
  int64_t i = 0;
  for (; i + lanes <= g.n; i += lanes) {
    auto sum = hn::LoadU(d, g.y + i);
    for (int s = 0; s < S; ++s)
      sum = hn::MulAdd(hn::LoadU(d, a + s * gap * g.a_column + i), hn::Set(d, x[s]), sum);
    hn::StoreU(sum, d, g.y + i);
  }
  for (int64_t j = 0; j < lanes && i + j < g.n; ++j) {
    for (int s = 0; s < S; ++s) g.y[i + j] += a[s * gap * g.a_column + i + j] * x[s];
  }
}

template <typename T>
void MultiplyVector(const Gemv<T>& g) {
  if (g.a_column == 1) {
    const int64_t gap = g.n / kInterleaveWays;
    for (int64_t row = 0; row < gap; ++row) DotRows<kInterleaveWays>(g, row, gap);
    for (int64_t row = kInterleaveWays * gap; row < g.n; ++row) DotRows<1>(g, row, 0);
    return;
  }
  std::fill_n(g.y, g.n, T{0});
  const int64_t gap = g.k / kInterleaveWays;
  for (int64_t column = 0; column < gap; ++column) AddColumns<kInterleaveWays>(g, column, gap);
  for (int64_t column = kInterleaveWays * gap; column < g.k; ++column) AddColumns<1>(g, column, 0);
}

GemvFunctions ChooseGemv() { return {MultiplyVector<float>, MultiplyVector<double>}; }

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseGemv);

GemvFunctions ChooseGemv() { return HWY_DYNAMIC_DISPATCH(ChooseGemv)(); }

}  // namespace fanfold::kernels::cpu
#endif
