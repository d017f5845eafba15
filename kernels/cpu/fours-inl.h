// A shortcut for folds, compiled once for each target.
//
// Widening to float64 is most of a fold's cost. Where four elements can first be joined exactly in
// float32, only their result needs widening. That always holds for a maximum or minimum, and nearly
// always for a sum of 16-bit floats. The processor's inexact flag tells when an addition did round,
// and that tile is summed the long way, so no digit is ever lost to float32.

#if defined(FANFOLD_KERNELS_CPU_FOURS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_FOURS_INL_H_
#undef FANFOLD_KERNELS_CPU_FOURS_INL_H_
#else
#define FANFOLD_KERNELS_CPU_FOURS_INL_H_
#endif

#include <hwy/highway.h>

#include <cfenv>

#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kGroup = 2 * hn::MaxLanes(Tag<float>());

// Each of a group of results joins four elements that lie `gap` apart. Unless kInOrder, the results
// may change places.
template <Primitive P, bool kInOrder, typename T>
HWY_INLINE void JoinGroups(const T* in, int64_t gap, float* out) {
  const Tag<float> d;
  const hn::RebindToUnsigned<decltype(d)> du;
  constexpr bool kEvenAndOdd = kHasVectors && std::is_same_v<T, BFloat16>;
  hn::Vec<decltype(d)> first[4], second[4];
#pragma GCC unroll 4
  for (int s = 0; s < 4; ++s) {
    if constexpr (kEvenAndOdd) {
      const auto pairs = hn::BitCast(du, hn::LoadU(Tag<uint16_t>(), &in[s * gap].bits));
      first[s] = hn::BitCast(d, hn::ShiftLeft<16>(pairs));
      second[s] = hn::BitCast(d, hn::And(pairs, hn::Set(du, 0xFFFF0000)));
    } else {
      LoadTwoAs(d, in + s * gap, first[s], second[s]);
    }
  }
  const auto x =
      Evaluate<P>(d, Evaluate<P>(d, first[0], first[1]), Evaluate<P>(d, first[2], first[3]));
  const auto y =
      Evaluate<P>(d, Evaluate<P>(d, second[0], second[1]), Evaluate<P>(d, second[2], second[3]));
  if constexpr (kEvenAndOdd && kInOrder) {
    hn::StoreInterleaved2(x, y, d, out);
  } else {
    hn::StoreU(x, d, out);
    hn::StoreU(y, d, out + hn::Lanes(d));
  }
}

// As JoinGroups, for `count` results. Requires count >= kGroup.
template <Primitive P, bool kInOrder, typename T>
void JoinFours(const T* in, int64_t count, int64_t gap, int64_t lookahead, float* out) {
  constexpr int64_t kLength = kLine / sizeof(T);
  int64_t i = 0;
  for (; i + kLength + kGroup <= count || i + kLength == count; i += kLength) {
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + i + lookahead);
    for (int64_t k = i; k < i + kLength; k += kGroup) JoinGroups<P, kInOrder>(in + k, gap, out + k);
  }
  for (; i < count; i += kGroup) {
    const int64_t k = std::min(i, count - kGroup);
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + k + lookahead);
    JoinGroups<P, true>(in + k, gap, out + k);
  }
}

// Whether all the arithmetic by which `join` fills `out` was exact.
template <Primitive P, typename Join>
HWY_INLINE bool Exactly(float* out, Join join) {
  constexpr bool kMayRound = P == Primitive::kAdd;
  if (kMayRound && std::fetestexcept(FE_INEXACT) != 0) std::feclearexcept(FE_INEXACT);
  asm volatile("" : : "r"(out) : "memory");
  join();
  asm volatile("" : : "r"(out) : "memory");
  return !kMayRound || std::fetestexcept(FE_INEXACT) == 0;
}

// A FoldFunction, given the folds of T itself and of float32.
template <Primitive P, typename T, FoldFunction kFoldWhole, FoldFunction kFoldFloats>
void FoldByFours(const std::byte* tile, int64_t count, const Folding& folding,
                 const Strands& strands, std::byte* sums) {
  constexpr int64_t kFewestElements = 256;  // Below it, two passes cost more than they save.
  const auto* in = reinterpret_cast<const T*>(tile);
  alignas(kLine) float fours[kLargestTile + kStrands * kStrip];
  const auto* narrowed = reinterpret_cast<const std::byte*>(fours);

  const bool one_row = folding.rows && folding.length == 0;
  if (strands.count == 4 && strands.sum_gap == 0 && 4 * count >= kFewestElements) {
    // The strands have the same accumulators.
    const auto join = [&] {
      (one_row ? JoinFours<P, false, T> : JoinFours<P, true, T>)(in, count, strands.tile_gap,
                                                                 strands.lookahead, fours);
    };
    if (Exactly<P>(fours, join)) {
      std::fill_n(fours + count, kFoldSlack, 0);
      return kFoldFloats(narrowed, count, folding, {}, sums);
    }
  } else if (one_row && count >= kFewestElements) {
    // Each strand is one row, and becomes the join of its quarters and then what is left over.
    const int64_t quarter = count / 4, shorter = count - 3 * quarter;
    const int64_t pitch = RoundUp(quarter + kFoldSlack + 3, kGroup);
    const auto join = [&] {
      for (int64_t s = 0; s < strands.count; ++s) {
        const T* row = in + s * strands.tile_gap;
        float* out = fours + s * pitch;
        JoinFours<P, false>(row, quarter, quarter, strands.lookahead, out);
        std::fill_n(out + quarter, kFoldSlack + 3, 0);
        for (int64_t i = quarter; i < shorter; ++i) out[i] = Convert<float>(row[3 * quarter + i]);
      }
    };
    if (Exactly<P>(fours, join))
      return kFoldFloats(narrowed, shorter, folding, {strands.count, pitch, strands.sum_gap}, sums);
  }
  kFoldWhole(tile, count, folding, strands, sums);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
