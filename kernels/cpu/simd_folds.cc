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

template <typename Wide>
Wide Identity(Primitive join) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (join == Primitive::kAdd) return 0;
  return Convert<Wide>(join == Primitive::kMaximum ? -kInfinity : kInfinity);
}

// P is kAdd, kMaximum or kMinimum.
template <Primitive P, typename T>
struct Folder {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  using D = hn::CappedTag<Wide, 8>;
  using V = hn::Vec<D>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kLineLength = std::max<int64_t>(kLine / sizeof(T), 2 * kLanes);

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
  template <int S>
  static HWY_INLINE void Columns(const T* in, int64_t length, int64_t gap, int64_t lookahead,
                                 Wide* sums) {
    const D d;
    int64_t i = 0;
    for (; i + kLineLength <= length; i += kLineLength) {
      for (int s = 0; s < S && S > 1; ++s) __builtin_prefetch(in + s * gap + i + lookahead);
      for (int64_t k = 0; k < kLineLength; k += 2 * kLanes) {
        const int64_t j = i + k;
        V first = hn::LoadU(d, sums + j);
        V second = hn::LoadU(d, sums + j + kLanes);
        for (int s = 0; s < S; ++s) {
          V x, y;
          LoadTwoWide(d, in + s * gap + j, x, y);
          first = Join(first, x);
          second = Join(second, y);
        }
        hn::StoreU(first, d, sums + j);
        hn::StoreU(second, d, sums + j + kLanes);
      }
    }
    for (; i + kLanes <= length; i += kLanes) {
      V sum = hn::LoadU(d, sums + i);
      for (int s = 0; s < S; ++s) sum = Join(sum, in + s * gap + i);
      hn::StoreU(sum, d, sums + i);
    }
    for (int j = 0; j < kLanes - 1 && i + j < length; ++j) {
      for (int s = 0; s < S; ++s) sums[i + j] = Join(sums[i + j], in[s * gap + i + j]);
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

  // Row, for kStrands tiles at once.
  static HWY_INLINE void Rows(const T* in, int64_t length, const Strands& strands, Wide* sums) {
    const D d;
    const int64_t gap = strands.tile_gap;
    V rows[kStrands];
    for (int s = 0; s < kStrands; ++s) rows[s] = hn::Set(d, Identity<Wide>(P));
    int64_t i = 0;
    for (; i + kLineLength <= length; i += kLineLength) {
      for (int s = 0; s < kStrands; ++s) {
        __builtin_prefetch(in + s * gap + i + strands.lookahead);
        for (int64_t j = 0; j < kLineLength; j += 2 * kLanes) {
          V x, y;
          LoadTwoWide(d, in + s * gap + i + j, x, y);
          rows[s] = Join(rows[s], Join(x, y));
        }
      }
    }
    for (; i + kLanes <= length; i += kLanes) {
      for (int s = 0; s < kStrands; ++s) rows[s] = Join(rows[s], in + s * gap + i);
    }
#pragma GCC unroll 4
    for (int s = 0; s < kStrands; ++s)
      Finish(rows[s], in + s * gap + i, in + s * gap + length, sums[s * strands.sum_gap]);
  }

  // Runs of fewer than 8 elements, which are too short for vectors.
  static HWY_NOINLINE void ShortRuns(const T* in, int64_t count, int64_t length, const Runs& runs,
                                     Wide* accumulators) {
    const int64_t* start = runs.starts.data();
    for (const T* end = in + count; in < end; in += length) {
      Wide* sums = accumulators + *start++;
      if (runs.stride == 1) {
        for (int i = 0; i < 7 && i < length; ++i) {
          sums[i] = Join(sums[i], in[i]);
        }
      } else {
        Wide sum = Convert<Wide>(in[0]);
        for (int i = 1; i < 7 && i < length; ++i) sum = Join(sum, in[i]);
        *sums = EvaluateBinary<P>(*sums, sum);
      }
    }
  }

  static void Fold(const std::byte* tile, int64_t count, const Runs& runs, const Strands& strands,
                   std::byte* accumulators) {
    const auto* in = reinterpret_cast<const T*>(tile);
    const T* const end = in + count;
    const int64_t length = runs.length == 0 ? count : runs.length;
    const auto [tiles, gap, sum_gap, lookahead] = strands;
    if (length < 8) {
      for (int s = 0; s < tiles; ++s) {
        ShortRuns(in + s * gap, count, length, runs,
                  reinterpret_cast<Wide*>(accumulators) + s * sum_gap);
      }
      return;
    }
    const bool columns = runs.stride == 1;
    for (const int64_t* start = runs.starts.data(); in < end; in += length, ++start) {
      Wide* sums = reinterpret_cast<Wide*>(accumulators) + *start;
      // Runs that share accumulators go together as strands do, to load and store those once.
      const bool neighbours =
          columns && tiles == 1 && in + kStrands * length <= end &&
          std::all_of(start, start + kStrands, [&](int64_t s) { return s == *start; });
      if (neighbours || (columns && tiles > 1 && sum_gap == 0)) {
        Columns<kStrands>(in, length, neighbours ? length : gap, lookahead, sums);
        if (neighbours) {
          in += (kStrands - 1) * length;
          start += kStrands - 1;
        }
      } else if (columns) {
        for (int s = 0; s < tiles; ++s) Columns<1>(in + s * gap, length, 0, 0, sums + s * sum_gap);
      } else if (tiles == 1) {
        Row(in, length, *sums);
      } else {
        Rows(in, length, strands, sums);
      }
    }
  }
};

// [rows, kLength] into [rows], with a row in each lane.
template <int kLength>
void SumShortRows(const std::byte* tile, int64_t count, const Runs& /*runs*/,
                  const Strands& strands, std::byte* accumulators) {
  const hn::CappedTag<double, 8> d;
  const hn::Rebind<float, decltype(d)> narrow;
  const auto* in = reinterpret_cast<const float*>(tile);
  auto* sums = reinterpret_cast<double*>(accumulators);
  const auto [tiles, gap, sum_gap, lookahead] = strands;
  const int64_t rows = count / kLength;
  int64_t row = 0;
  for (; row + hn::Lanes(d) <= rows; row += hn::Lanes(d)) {
    for (int s = 0; s < tiles; ++s) {
      const float* at = in + s * gap + row * kLength;
      __builtin_prefetch(at + lookahead);
      hn::Vec<decltype(narrow)> x[4];
      if constexpr (kLength == 2) hn::LoadInterleaved2(narrow, at, x[0], x[1]);
      if constexpr (kLength == 3) hn::LoadInterleaved3(narrow, at, x[0], x[1], x[2]);
      if constexpr (kLength == 4) hn::LoadInterleaved4(narrow, at, x[0], x[1], x[2], x[3]);
      auto sum = hn::LoadU(d, sums + s * sum_gap + row);
      for (int i = 0; i < kLength; ++i) sum = hn::Add(sum, hn::PromoteTo(d, x[i]));
      hn::StoreU(sum, d, sums + s * sum_gap + row);
    }
  }
  for (; row < rows; ++row) {
    for (int s = 0; s < tiles; ++s) {
      for (int i = 0; i < kLength; ++i) sums[s * sum_gap + row] += in[s * gap + row * kLength + i];
    }
  }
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
