// The product is built of tiles of kRows rows and a few vectors of columns, whose sums stay in
// registers while k is swept. A tile's part of a comes from L1, and its part of b from L2, where b
// is packed in the order in which tiles read it. Every element is summed in order of k, so the way
// that a product is cut into blocks and tiles changes no bit.

#include "kernels/cpu/matmul/gemm.h"

#include <algorithm>

#include "kernels/core/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul/gemm.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// A tile's sums take 24 of 32 registers, or 12 of 16.
inline constexpr int kRows = 6;
inline constexpr int kMaxVectors = HWY_ARCH_X86 != 0 && HWY_TARGET > HWY_AVX3 ? 2 : 4;

// In a packed a, the elements of a tile's column lie together, padded to this many.
inline constexpr int64_t kPackedRows = 8;

template <typename T>
inline constexpr int64_t kLanesOf = hn::MaxLanes(FullTag<T>());

// Computes one tile, which is all of `g`. Its b is packed, with kVectors whole vectors in each row.
// A tile with fewer than kRows rows computes its last row several times.
template <int kVectors, typename T>
HWY_NOINLINE void MultiplyTile(const Gemm<T>& g) {
  if constexpr (kVectors > 1) {
    if (g.n <= (kVectors - 1) * kLanesOf<T>) return MultiplyTile<kVectors - 1>(g);
  }
  const FullTag<T> d;
  constexpr int64_t kWidth = kVectors * kLanesOf<T>;
  const T* rows[kRows];
  hn::Vec<FullTag<T>> sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = std::min<int64_t>(i, g.m - 1);
    rows[i] = g.a + row * g.a_row;
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = hn::Zero(d);
      __builtin_prefetch(g.c + row * g.c_row + j * kLanesOf<T>);
    }
  }
  const T* b = g.b;
  const int64_t step = g.a_column;
#pragma GCC unroll 2
  for (int64_t at = 0, end = g.k * step; at < end; at += step, b += kWidth) {
    hn::Vec<FullTag<T>> columns[kVectors];
    for (int j = 0; j < kVectors; ++j) columns[j] = hn::Load(d, b + j * kLanesOf<T>);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const auto x = hn::Set(d, rows[i][at]);
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(x, columns[j], sums[i][j]);
    }
  }

  const bool whole = g.m == kRows && g.n == kWidth, accumulate = g.accumulate;
  alignas(kCacheLine) T edge[kRows * kWidth];
  T* const out = whole ? g.c : edge;
  const int64_t pitch = whole ? g.c_row : kWidth;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      T* at = out + i * pitch + j * kLanesOf<T>;
      hn::StoreU(whole && accumulate ? hn::Add(hn::LoadU(d, at), sums[i][j]) : sums[i][j], d, at);
    }
  }
  for (int64_t i = 0; i < g.m && !whole; ++i) {
    T* c = g.c + i * g.c_row;
    for (int64_t j = 0; j < g.n; ++j)
      c[j] = accumulate ? c[j] + edge[i * kWidth + j] : edge[i * kWidth + j];
  }
}

// Copies four columns of four elements, where the columns are contiguous, into rows `pitch` apart.
template <typename T>
HWY_INLINE void TransposeFour(const T* in, int64_t gap, T* out, int64_t pitch) {
  if constexpr (sizeof(T) == 4 && kHasVectors) {
    const hn::CappedTag<T, 4> d;
    hn::Vec<decltype(d)> x[4];
    for (int j = 0; j < 4; ++j) x[j] = hn::LoadU(d, in + j * gap);
    const auto even_low = InterleaveLower(d, x[0], x[2]), odd_low = InterleaveLower(d, x[1], x[3]);
    const auto even_high = InterleaveUpper(d, x[0], x[2]),
               odd_high = InterleaveUpper(d, x[1], x[3]);
    hn::StoreU(InterleaveLower(d, even_low, odd_low), d, out);
    hn::StoreU(InterleaveUpper(d, even_low, odd_low), d, out + pitch);
    hn::StoreU(InterleaveLower(d, even_high, odd_high), d, out + 2 * pitch);
    hn::StoreU(InterleaveUpper(d, even_high, odd_high), d, out + 3 * pitch);
  } else {
    for (int i = 0; i < 16; ++i) out[i / 4 * pitch + i % 4] = in[i % 4 * gap + i / 4];
  }
}

// Packs the columns of b that one column of tiles reads, padded with zeros to whole vectors.
template <typename T>
void PackColumns(const T* b, int64_t row, int64_t column, int64_t k, int64_t n, T* out) {
  const FullTag<T> d;
  const int64_t pitch = RoundUp(n, kLanesOf<T>);
  int64_t done = 0;
  if (column == 1) {
    done = n / kLanesOf<T> * kLanesOf<T>;
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t j = 0; j < done; j += kLanesOf<T>) {
        __builtin_prefetch(b + (p + 16) * row + j);
        hn::Store(hn::LoadU(d, b + p * row + j), d, out + p * pitch + j);
      }
    }
  } else if (row == 1 && k >= 4) {
    for (; done + 4 <= n; done += 4) {
      for (int64_t p = 0; p < k; p += 4) {
        const int64_t first = std::min(p, k - 4);
        __builtin_prefetch(b + (done + 8 + p / 4 % 4) * column + p);
        TransposeFour(b + done * column + first, column, out + first * pitch + done, pitch);
      }
    }
  }
  for (int64_t p = 0; p < k && done < pitch; ++p) {
    for (int64_t j = done; j < pitch; ++j) out[p * pitch + j] = j < n ? b[p * row + j * column] : 0;
  }
}

// Packs a, with kPackedRows * k elements for each row of tiles.
template <typename T>
void PackRows(const Gemm<T>& g, T* out) {
  const int64_t m = g.m, k = g.k, gap = g.a_row;
  constexpr int64_t kTogether = 8;  // Reading this many columns at once fills whole cache lines.
  for (int64_t first = 0; first < k; first += kTogether) {
    const int64_t end = std::min(k, first + kTogether);
    for (int64_t row = 0; row < m; row += kRows) {
      for (int64_t p = first; p < end; ++p) {
        const T* in = g.a + row * gap + p * g.a_column;
        T* to = out + (row / kRows * k + p) * kPackedRows;
        __builtin_prefetch(in + kTogether * g.a_column);
        if (gap == 1 && row + kPackedRows <= m) {
          std::copy_n(in, kPackedRows, to);
        } else {
          for (int64_t i = 0; i < kRows && row + i < m; ++i) to[i] = in[i * gap];
        }
      }
    }
  }
}

template <typename T>
void Multiply(const Gemm<T>& g) {
  constexpr int64_t kWidth = kMaxVectors * kLanesOf<T>;
  T* const packed_b = g.workspace;
  T* const packed_a = g.workspace + kGemmPanel * kGemmDepth;
  // Contiguous rows are read where they lie.
  const bool packs_a = g.a_column != 1;
  if (packs_a) PackRows(g, packed_a);
  Gemm<T> tile = g;
  if (packs_a) std::tie(tile.a_row, tile.a_column) = std::pair(1, kPackedRows);
  for (int64_t first = 0; first < g.n; first += kGemmPanel) {
    const int64_t end = std::min(g.n, first + kGemmPanel);
    for (int64_t j = first; j < end; j += kWidth) {
      PackColumns(g.b + j * g.b_column, g.b_row, g.b_column, g.k, std::min(kWidth, end - j),
                  packed_b + (j - first) * g.k);
    }
    for (int64_t i = 0; i < g.m; i += kRows) {
      tile.m = std::min<int64_t>(kRows, g.m - i);
      tile.a = packs_a ? packed_a + i / kRows * kPackedRows * g.k : g.a + i * g.a_row;
      for (int64_t j = first; j < end; j += kWidth) {
        tile.n = std::min(kWidth, end - j);
        tile.b = packed_b + (j - first) * g.k;
        tile.c = g.c + i * g.c_row + j;
        MultiplyTile<kMaxVectors>(tile);
      }
    }
  }
}

GemmFunctions ChooseGemm() { return {Multiply<float>, Multiply<double>}; }

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseGemm);

GemmFunctions ChooseGemm() { return HWY_DYNAMIC_DISPATCH(ChooseGemm)(); }

}  // namespace fanfold::kernels::cpu
#endif
