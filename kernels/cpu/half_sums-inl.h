// A shortcut for sums of 16-bit floats, compiled once for each target.
//
// Widening to float64 is most of such a sum's cost. Four 16-bit floats nearly always add up exactly
// in float32, and then only their total needs widening. The processor's inexact flag tells when one
// addition did round, and that tile is summed the long way. So no digit is ever lost to float32.

#if defined(FANFOLD_KERNELS_CPU_HALF_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_HALF_SUMS_INL_H_
#undef FANFOLD_KERNELS_CPU_HALF_SUMS_INL_H_
#else
#define FANFOLD_KERNELS_CPU_HALF_SUMS_INL_H_
#endif

#include <hwy/highway.h>

#include <cfenv>

#include "kernels/cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kHalfGroup = 2 * hn::MaxLanes(Tag<float>());
inline constexpr int64_t kHalfLine = kLine / 2;

// Each of a group of sums takes four elements that lie `gap` apart. Unless kInOrder, the sums may
// change places.
template <bool kInOrder, typename T>
HWY_INLINE void AddGroups(const T* in, int64_t gap, float* out) {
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
  const auto x = hn::Add(hn::Add(first[0], first[1]), hn::Add(first[2], first[3]));
  const auto y = hn::Add(hn::Add(second[0], second[1]), hn::Add(second[2], second[3]));
  if constexpr (kEvenAndOdd && kInOrder) {
    hn::StoreInterleaved2(x, y, d, out);
  } else {
    hn::StoreU(x, d, out);
    hn::StoreU(y, d, out + hn::Lanes(d));
  }
}

// As AddGroups, for `count` sums. Requires count >= kHalfGroup.
template <bool kInOrder, typename T>
void AddFours(const T* in, int64_t count, int64_t gap, int64_t lookahead, float* out) {
  int64_t i = 0;
  for (; i + kHalfLine + kHalfGroup <= count || i + kHalfLine == count; i += kHalfLine) {
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + i + lookahead);
    for (int64_t k = i; k < i + kHalfLine; k += kHalfGroup)
      AddGroups<kInOrder>(in + k, gap, out + k);
  }
  for (; i < count; i += kHalfGroup) {
    const int64_t k = std::min(i, count - kHalfGroup);
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + k + lookahead);
    AddGroups<true>(in + k, gap, out + k);
  }
}

// Whether all the arithmetic by which `add` fills `out` was exact.
template <typename Add>
HWY_INLINE bool Exactly(float* out, Add add) {
  if (std::fetestexcept(FE_INEXACT) != 0) std::feclearexcept(FE_INEXACT);
  asm volatile("" : : "r"(out) : "memory");
  add();
  asm volatile("" : : "r"(out) : "memory");
  return std::fetestexcept(FE_INEXACT) == 0;
}

// A FoldFunction, given the sums of T itself and of float32.
template <typename T, FoldFunction kSumHalves, FoldFunction kSumFloats>
void SumHalves(const std::byte* tile, int64_t count, const Folding& folding, const Strands& strands,
               std::byte* sums) {
  constexpr int64_t kFewestElements = 256;  // Below it, reading the flag costs more than it saves.
  const auto* in = reinterpret_cast<const T*>(tile);
  alignas(kLine) float fours[kLargestTile + kStrands * kStrip];
  const auto* narrowed = reinterpret_cast<const std::byte*>(fours);

  const bool one_row = folding.rows && folding.length == 0;
  if (strands.count == 4 && strands.sum_gap == 0 && 4 * count >= kFewestElements) {
    // The strands have the same accumulators.
    const auto add = [&] {
      (one_row ? AddFours<false, T> : AddFours<true, T>)(in, count, strands.tile_gap,
                                                         strands.lookahead, fours);
    };
    if (Exactly(fours, add)) {
      std::fill_n(fours + count, kFoldSlack, 0);
      return kSumFloats(narrowed, count, folding, {}, sums);
    }
  } else if (one_row && count >= kFewestElements) {
    // Each strand is one row, and becomes the sums of its quarters and then what is left over.
    const int64_t quarter = count / 4, shorter = count - 3 * quarter;
    const int64_t pitch = RoundUp(quarter + kFoldSlack + 3, kHalfGroup);
    const auto add = [&] {
      for (int64_t s = 0; s < strands.count; ++s) {
        const T* row = in + s * strands.tile_gap;
        float* out = fours + s * pitch;
        AddFours<false>(row, quarter, quarter, strands.lookahead, out);
        std::fill_n(out + quarter, kFoldSlack + 3, 0);
        for (int64_t i = quarter; i < shorter; ++i) out[i] = Convert<float>(row[3 * quarter + i]);
      }
    };
    if (Exactly(fours, add))
      return kSumFloats(narrowed, shorter, folding, {strands.count, pitch, strands.sum_gap}, sums);
  }
  kSumHalves(tile, count, folding, strands, sums);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
