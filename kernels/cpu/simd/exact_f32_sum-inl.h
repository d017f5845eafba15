// A shortcut for reductions, compiled once for each target.
//
// Widening to float64 is most of a reduction's cost. If four elements can first be combined exactly
// in float32, only their result needs widening. That always holds for a maximum or minimum, and
// nearly always for a sum of 16-bit floats. The processor's inexact flag tells when an addition did
// round. That tile is then summed again in float64, so no digit is ever lost to float32.

#if defined(FANFOLD_KERNELS_CPU_SIMD_EXACT_F32_SUM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_SIMD_EXACT_F32_SUM_INL_H_
#undef FANFOLD_KERNELS_CPU_SIMD_EXACT_F32_SUM_INL_H_
#else
#define FANFOLD_KERNELS_CPU_SIMD_EXACT_F32_SUM_INL_H_
#endif

#include <hwy/highway.h>

#include <cfenv>

#if HWY_ARCH_X86_64
#include <xmmintrin.h>
#endif

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/math-inl.h"
#include "kernels/cpu/simd/reductions.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// A group is two vectors of float32.
inline constexpr int64_t kGroup = 2 * hn::MaxLanes(FullTag<float>());

// Returns whether any arithmetic has rounded since the last call. On x86 this avoids the C library,
// which would also read the slow x87 unit.
HWY_INLINE bool TestAndClearInexact() {
#if HWY_ARCH_X86_64
  const unsigned status = _mm_getcsr();
  if ((status & _MM_EXCEPT_INEXACT) == 0) return false;
  _mm_setcsr(status & ~_MM_EXCEPT_INEXACT);
#else
  if (std::fetestexcept(FE_INEXACT) == 0) return false;
  std::feclearexcept(FE_INEXACT);
#endif
  return true;
}

template <typename T>
inline constexpr bool kEvenAndOdd = (kHasVectors && std::is_same_v<T, BFloat16>);

// Loads a group as two float32 vectors: its two halves or, if kEvenAndOdd, its even and its odd
// elements.
template <typename T>
HWY_INLINE void LoadGroup(const T* in, hn::Vec<FullTag<float>>& first,
                          hn::Vec<FullTag<float>>& second) {
  const FullTag<float> d;
  if constexpr (kEvenAndOdd<T>) {
    const hn::RebindToUnsigned<decltype(d)> du;
    const auto pairs = hn::BitCast(du, hn::LoadU(FullTag<uint16_t>(), &in->bits));
    first = hn::BitCast(d, hn::ShiftLeft<16>(pairs));
    second = hn::BitCast(d, hn::And(pairs, hn::Set(du, 0xFFFF0000)));
  } else {
    LoadTwoAs(d, in, first, second);
  }
}

template <Primitive P>
HWY_INLINE hn::Vec<FullTag<float>> CombineFour(const hn::Vec<FullTag<float>> (&x)[4]) {
  const FullTag<float> d;
  return Evaluate<P>(d, Evaluate<P>(d, x[0], x[1]), Evaluate<P>(d, x[2], x[3]));
}

// Writes a group of results, each of which combines four elements that lie `gap` apart.
template <Primitive P, typename T>
HWY_INLINE void CombineGroups(const T* in, int64_t gap, float* out) {
  const FullTag<float> d;
  hn::Vec<decltype(d)> first[4], second[4];
#pragma GCC unroll 4
  for (int s = 0; s < 4; ++s) LoadGroup(in + s * gap, first[s], second[s]);
  if constexpr (kEvenAndOdd<T>) {
    hn::StoreInterleaved2(CombineFour<P>(first), CombineFour<P>(second), d, out);
  } else {
    hn::StoreU(CombineFour<P>(first), d, out);
    hn::StoreU(CombineFour<P>(second), d, out + hn::Lanes(d));
  }
}

// Does the work of CombineGroups for `count` results. Requires count >= kGroup.
template <Primitive P, typename T>
HWY_NOINLINE void CombineTiles(const T* in, int64_t count, int64_t gap, int64_t lookahead,
                               float* out) {
  constexpr int64_t kLine = kCacheLine / sizeof(T), kLength = std::max(kLine, kGroup);
  int64_t i = 0;
  for (; i + kLength + kGroup <= count || i + kLength == count; i += kLength) {
    for (int64_t k = i; k < i + kLength; k += kLine) {
      for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + k + lookahead);
    }
    for (int64_t k = i; k < i + kLength; k += kGroup) CombineGroups<P>(in + k, gap, out + k);
  }
#pragma GCC unroll 1
  for (; i < count; i += kGroup) {
    const int64_t k = std::min(i, count - kGroup);
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + k + lookahead);
    CombineGroups<P>(in + k, gap, out + k);
  }
}

// Combines all elements of a row, which must be at least two groups long.
template <Primitive P, typename T>
HWY_INLINE double CombineRow(const T* row, int64_t length, int64_t lookahead) {
  const FullTag<float> d;
  using Wide = std::conditional_t<P == Primitive::kAdd, double, float>;
  const FullTag<Wide> wide;
  constexpr int64_t kLanes = kGroup / 2, kParts = kLanes / hn::MaxLanes(wide);
  const FmaAdder<FullTag<double>> add;
  hn::Vec<FullTag<Wide>> sums[2][kParts];
  for (int part = 0; part < kParts; ++part)
    sums[0][part] = sums[1][part] = hn::Set(wide, Identity<Wide>(P));
  const auto accumulate = [&](const hn::Vec<decltype(d)>(&x)[4], auto& parts) HWY_ATTR {
    const auto combined = CombineFour<P>(x);
    for (int part = 0; part < kParts; ++part) {
      if constexpr (P == Primitive::kAdd) {
        parts[part] = add(parts[part], WidePart(d, combined, part));
      } else {
        parts[part] = Evaluate<P>(d, parts[part], combined);
      }
    }
  };
  const auto accumulate_groups = [&](const T* at, auto& parts) HWY_ATTR {
    for (int64_t k = 0; k < 2 * kGroup; k += kCacheLine / sizeof(T))
      __builtin_prefetch(at + k + lookahead);
    hn::Vec<decltype(d)> x[4];
    LoadGroup(at, x[0], x[1]);
    LoadGroup(at + kGroup, x[2], x[3]);
    accumulate(x, parts);
  };
  int64_t i = 0;
  for (; i + 4 * kGroup <= length; i += 4 * kGroup) {
    accumulate_groups(row + i, sums[0]);
    accumulate_groups(row + i + 2 * kGroup, sums[1]);
  }
  if (i + 2 * kGroup <= length) accumulate_groups(row + std::exchange(i, i + 2 * kGroup), sums[0]);
  if (i < length) {
    // Load the row's last two groups, and mask out the elements that are already counted.
    __builtin_prefetch(row + i + lookahead);
    hn::Vec<decltype(d)> x[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const int64_t start = length - (4 - j) * kLanes;
      x[j] = hn::IfThenElse(FirstLanes(d, i - start), hn::Set(d, Identity<float>(P)),
                            LoadAs(d, row + start));
    }
    accumulate(x, sums[1]);
  }
  auto total = Evaluate<P>(wide, sums[0][0], sums[1][0]);
  if constexpr (kParts == 2)
    total = Evaluate<P>(wide, total, Evaluate<P>(wide, sums[0][1], sums[1][1]));
  if constexpr (P == Primitive::kAdd) {
    return hn::GetLane(hn::SumOfLanes(wide, total));
  } else {
    if (!hn::AllFalse(d, hn::IsNaN(total))) return std::numeric_limits<double>::quiet_NaN();
    return hn::GetLane(P == Primitive::kMaximum ? hn::MaxOfLanes(d, total)
                                                : hn::MinOfLanes(d, total));
  }
}

// Calls `combine`, which fills `out`, and returns whether all of its arithmetic was exact.
template <Primitive P, typename Combine>
HWY_INLINE bool RunsWithoutRounding(void* out, Combine combine) {
  constexpr bool kMayRound = P == Primitive::kAdd;
  if (kMayRound) TestAndClearInexact();
  asm volatile("" : : "r"(out) : "memory");
  combine();
  asm volatile("" : : "r"(out) : "memory");
  return !kMayRound || !TestAndClearInexact();
}

// A ReduceFunction that tries the shortcut. kReduceFloat32 finishes the shortcut's work, and
// kReduceDirectly is the fallback.
template <Primitive P, typename T, ReduceFunction kReduceDirectly, ReduceFunction kReduceFloat32>
void ReduceThroughFloat32(const std::byte* tile, int64_t count, const ReductionLayout& layout,
                          const Interleave& interleave, std::byte* sums) {
  constexpr int64_t kMinRowLength = 256;  // Shorter rows are faster when read four at a time.
  constexpr int64_t kMinElements = 256;   // For fewer, two passes cost more than they save.
  const auto* in = reinterpret_cast<const T*>(tile);
  if (const RunPattern p = PatternOf(layout, count); layout.rows && p.length >= kMinRowLength) {
    double totals[kInterleaveWays * (kMaxTileSize / kMinRowLength)];
    const auto combine = [&]() HWY_ATTR {
      double* total = totals;
      for (int64_t s = 0; s < interleave.ways; ++s) {
        for (int64_t k = 0; k < p.kept_count; ++k, ++total) {
          *total = Identity<double>(P);
          for (int64_t r = 0; r < p.reduced_count; ++r) {
            const T* row = in + s * interleave.tile_gap + p.kept[k] + p.reduced[r];
            *total = EvaluateBinary<P>(*total, CombineRow<P>(row, p.length, interleave.lookahead));
          }
        }
      }
    };
    if (RunsWithoutRounding<P>(totals, combine)) {
      for (int64_t s = 0; s < interleave.ways; ++s) {
        double* sum = reinterpret_cast<double*>(sums) + s * interleave.sum_gap;
#pragma GCC unroll 1
        for (int64_t k = 0; k < p.kept_count; ++k)
          sum[k] = EvaluateBinary<P>(sum[k], totals[s * p.kept_count + k]);
      }
      return;
    }
  } else if (interleave.ways == 4 && interleave.sum_gap == 0 && 4 * count >= kMinElements) {
    // The four tiles share their accumulators, so they can be combined element by element.
    alignas(kCacheLine) float combined[kMaxTileSize + kReduceOverrun];
    const auto combine = [&] {
      CombineTiles<P>(in, count, interleave.tile_gap, interleave.lookahead, combined);
    };
    if (RunsWithoutRounding<P>(combined, combine)) {
      std::fill_n(combined + count, kReduceOverrun, 0);
      return kReduceFloat32(reinterpret_cast<const std::byte*>(combined), count, layout, {}, sums);
    }
  }
  kReduceDirectly(tile, count, layout, interleave, sums);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
