// The loops that fold a tile into accumulators.

#include <algorithm>
#include <limits>

#include "kernels/core/arithmetic.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_folds.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// P is kAdd, kMaximum or kMinimum.
template <Primitive P, typename T>
struct Folder {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  using D = hn::CappedTag<Wide, 8>;
  using V = hn::Vec<D>;

  static HWY_INLINE Wide Join(Wide sum, T x) { return EvaluateBinary<P>(sum, Convert<Wide>(x)); }

  static HWY_INLINE V Join(V sum, V x) {
    if constexpr (P == Primitive::kAdd) {
      return hn::Add(sum, x);
    } else {
      auto replace = P == Primitive::kMaximum ? hn::Gt(x, sum) : hn::Lt(x, sum);
      if constexpr (!std::is_integral_v<T>) replace = hn::Or(replace, hn::IsNaN(x));
      return hn::IfThenElse(replace, x, sum);
    }
  }

  static HWY_INLINE V Join(V sum, const T* at) { return Join(sum, LoadWide(D(), at)); }

  // Joins the lanes of `partial`, and then the elements from `at` to `end`, into `sum`.
  static HWY_INLINE void Finish(V partial, const T* at, const T* end, Wide& sum) {
    const D d;
    Wide total = hn::GetLane(partial);
    if constexpr (P == Primitive::kAdd) {
      total = hn::GetLane(hn::SumOfLanes(d, partial));
    } else {
      alignas(64) Wide lanes[8];
      hn::Store(partial, d, lanes);
      for (size_t i = 1; i < hn::Lanes(d); ++i) total = EvaluateBinary<P>(total, lanes[i]);
    }
    // Fewer than 8 remain, which the bound tells the compiler, so that it does not vectorize them.
    for (int i = 0; i < 7 && at + i < end; ++i) total = Join(total, at[i]);
    sum = EvaluateBinary<P>(sum, total);
  }

  // [length] into [length], for S tiles in turn at each position.
  template <int S, bool kSharedSums>
  static HWY_INLINE void Columns(const T* in, int64_t length, int64_t tile_gap, int64_t sum_gap,
                                 Wide* sums) {
    const D d;
    const int64_t lanes = hn::Lanes(d);
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + lanes <= length; i += lanes) {
      if constexpr (kSharedSums) {
        V sum = hn::LoadU(d, sums + i);
        for (int s = 0; s < S; ++s) sum = Join(sum, in + s * tile_gap + i);
        hn::StoreU(sum, d, sums + i);
      } else {
        for (int s = 0; s < S; ++s) {
          Wide* at = sums + s * sum_gap + i;
          hn::StoreU(Join(hn::LoadU(d, at), in + s * tile_gap + i), d, at);
        }
      }
    }
    for (; i < length; ++i) {
      for (int s = 0; s < S; ++s)
        sums[s * sum_gap + i] = Join(sums[s * sum_gap + i], in[s * tile_gap + i]);
    }
  }

  // [length] into one, where length is at least 8.
  static HWY_INLINE void Row(const T* in, int64_t length, Wide& sum) {
    const D d;
    const int64_t lanes = hn::Lanes(d);
    V a = LoadWide(d, in);
    int64_t i = lanes;
    if (length >= 4 * lanes) {
      V b = LoadWide(d, in + lanes), c = LoadWide(d, in + 2 * lanes),
        e = LoadWide(d, in + 3 * lanes);
      for (i = 4 * lanes; i + 4 * lanes <= length; i += 4 * lanes) {
        a = Join(a, in + i);
        b = Join(b, in + i + lanes);
        c = Join(c, in + i + 2 * lanes);
        e = Join(e, in + i + 3 * lanes);
      }
      a = Join(Join(a, b), Join(c, e));
    }
    for (; i + lanes <= length; i += lanes) a = Join(a, in + i);
    Finish(a, in + i, in + length, sum);
  }

  static HWY_INLINE void FourRows(const T* in, int64_t length, int64_t gap, int64_t sum_gap,
                                  Wide* sums) {
    const D d;
    const int64_t lanes = hn::Lanes(d);
    V a = LoadWide(d, in), b = LoadWide(d, in + gap), c = LoadWide(d, in + 2 * gap),
      e = LoadWide(d, in + 3 * gap);
    int64_t i = lanes;
    for (; i + lanes <= length; i += lanes) {
      a = Join(a, in + i);
      b = Join(b, in + gap + i);
      c = Join(c, in + 2 * gap + i);
      e = Join(e, in + 3 * gap + i);
    }
    Finish(a, in + i, in + length, sums[0]);
    Finish(b, in + gap + i, in + gap + length, sums[sum_gap]);
    Finish(c, in + 2 * gap + i, in + 2 * gap + length, sums[2 * sum_gap]);
    Finish(e, in + 3 * gap + i, in + 3 * gap + length, sums[3 * sum_gap]);
  }

  static void Fold(const std::byte* tile, int64_t count, const Runs& runs, const Strands& strands,
                   std::byte* accumulators) {
    const auto* in = reinterpret_cast<const T*>(tile);
    const T* const end = in + count;
    const int64_t length = runs.length == 0 ? count : runs.length;
    const auto [tiles, gap, sum_gap] = strands;
    const bool columns = runs.stride == 1;
    for (const int64_t* start = runs.starts.data(); in < end; in += length) {
      Wide* sums = reinterpret_cast<Wide*>(accumulators) + *start++;
      if (columns && tiles == 1) {
        Columns<1, true>(in, length, 0, 0, sums);
      } else if (columns && sum_gap == 0) {
        Columns<kStrands, true>(in, length, gap, 0, sums);
      } else if (columns) {
        Columns<kStrands, false>(in, length, gap, sum_gap, sums);
      } else if (length < 8) {
        for (int s = 0; s < tiles; ++s) {
          Wide sum = sums[s * sum_gap];
          for (int i = 0; i < length; ++i) sum = Join(sum, in[s * gap + i]);
          sums[s * sum_gap] = sum;
        }
      } else if (tiles == 1) {
        Row(in, length, *sums);
      } else {
        FourRows(in, length, gap, sum_gap, sums);
      }
    }
  }
};

// [rows, kLength] into [rows], which the compiler vectorizes across the rows.
template <int kLength>
void SumShortRows(const std::byte* tile, int64_t count, const Runs& /*runs*/,
                  const Strands& strands, std::byte* accumulators) {
  constexpr int64_t kRowsAtOnce = 16;
  const auto sum_rows = [&](int64_t first, int64_t rows) HWY_ATTR {
    for (int s = 0; s < strands.count; ++s) {
      const float* HWY_RESTRICT in =
          reinterpret_cast<const float*>(tile) + s * strands.tile_gap + first * kLength;
      double* HWY_RESTRICT sums =
          reinterpret_cast<double*>(accumulators) + s * strands.sum_gap + first;
      for (int64_t row = 0; row < rows; ++row) {
        double sum = sums[row];
        for (int i = 0; i < kLength; ++i) sum += in[row * kLength + i];
        sums[row] = sum;
      }
    }
  };
  int64_t row = 0;
  for (; row + kRowsAtOnce <= count / kLength; row += kRowsAtOnce) sum_rows(row, kRowsAtOnce);
  sum_rows(row, count / kLength - row);
}

template <typename T>
FoldFunction ChooseFoldOf(Primitive reduction) {
  if (reduction == Primitive::kMax) return Folder<Primitive::kMaximum, T>::Fold;
  if (reduction == Primitive::kMin) return Folder<Primitive::kMinimum, T>::Fold;
  return Folder<Primitive::kAdd, T>::Fold;
}

FoldFunction ChooseFold(Primitive reduction, DType dtype, const Runs& runs) {
  const bool adds = reduction == Primitive::kSum || reduction == Primitive::kMean;
  const bool one_sum_a_run = runs.stride == 0 && runs.starts.back() + 1 == runs.starts.size();
  if (adds && dtype == DType::kFloat32 && one_sum_a_run) {
    if (runs.length == 2) return SumShortRows<2>;
    if (runs.length == 3) return SumShortRows<3>;
    if (runs.length == 4) return SumShortRows<4>;
  }
  switch (dtype) {
    case DType::kBFloat16:
      return Folder<Primitive::kAdd, BFloat16>::Fold;
    case DType::kFloat32:
      return ChooseFoldOf<float>(reduction);
    case DType::kFloat64:
      return ChooseFoldOf<double>(reduction);
    case DType::kInt32:
      return ChooseFoldOf<int32_t>(reduction);
    default:
      return ChooseFoldOf<int64_t>(reduction);
  }
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseFold);

FoldFunction ChooseFold(Primitive reduction, DType dtype, const Runs& runs) {
  return HWY_DYNAMIC_DISPATCH(ChooseFold)(reduction, dtype, runs);
}

void ResetSums(Primitive reduction, DType dtype, int64_t count, std::byte* sums) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double identity = reduction == Primitive::kMax ? -kInfinity : kInfinity;
  if (reduction == Primitive::kSum || reduction == Primitive::kMean) {
    std::fill_n(sums, count * 8, std::byte{0});
  } else if (IsFloat(dtype)) {
    std::fill_n(reinterpret_cast<double*>(sums), count, identity);
  } else {
    std::fill_n(reinterpret_cast<int64_t*>(sums), count, Convert<int64_t>(identity));
  }
}

}  // namespace fanfold::kernels::cpu
#endif
