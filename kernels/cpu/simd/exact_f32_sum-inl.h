// A shortcut for folds, compiled once for each target.
//
// Widening to float64 is most of a fold's cost. Where four elements can first be joined exactly in
// float32, only their result needs widening. That always holds for a maximum or minimum, and nearly
// always for a sum of 16-bit floats. The processor's inexact flag tells when an addition did round,
// and that tile is summed the long way, so no digit is ever lost to float32.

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

inline constexpr int64_t kGroup = 2 * hn::MaxLanes(Tag<float>());

// Whether any arithmetic has rounded since the last call. On x86 the C library would also visit the
// x87 unit, which is slow.
HWY_INLINE bool TakeInexact() {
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

// A group of elements as float32: its halves, or else its even and its odd elements.
template <typename T>
HWY_INLINE void LoadGroup(const T* in, hn::Vec<Tag<float>>& first, hn::Vec<Tag<float>>& second) {
  const Tag<float> d;
  if constexpr (kEvenAndOdd<T>) {
    const hn::RebindToUnsigned<decltype(d)> du;
    const auto pairs = hn::BitCast(du, hn::LoadU(Tag<uint16_t>(), &in->bits));
    first = hn::BitCast(d, hn::ShiftLeft<16>(pairs));
    second = hn::BitCast(d, hn::And(pairs, hn::Set(du, 0xFFFF0000)));
  } else {
    LoadTwoAs(d, in, first, second);
  }
}

template <Primitive P>
HWY_INLINE hn::Vec<Tag<float>> JoinFour(const hn::Vec<Tag<float>> (&x)[4]) {
  const Tag<float> d;
  return Evaluate<P>(d, Evaluate<P>(d, x[0], x[1]), Evaluate<P>(d, x[2], x[3]));
}

// Each of a group of results joins four elements that lie `gap` apart.
template <Primitive P, typename T>
HWY_INLINE void JoinGroups(const T* in, int64_t gap, float* out) {
  const Tag<float> d;
  hn::Vec<decltype(d)> first[4], second[4];
#pragma GCC unroll 4
  for (int s = 0; s < 4; ++s) LoadGroup(in + s * gap, first[s], second[s]);
  if constexpr (kEvenAndOdd<T>) {
    hn::StoreInterleaved2(JoinFour<P>(first), JoinFour<P>(second), d, out);
  } else {
    hn::StoreU(JoinFour<P>(first), d, out);
    hn::StoreU(JoinFour<P>(second), d, out + hn::Lanes(d));
  }
}

// As JoinGroups, for `count` results. Requires count >= kGroup.
template <Primitive P, typename T>
void JoinFours(const T* in, int64_t count, int64_t gap, int64_t lookahead, float* out) {
  constexpr int64_t kLength = kLine / sizeof(T);
  int64_t i = 0;
  for (; i + kLength + kGroup <= count || i + kLength == count; i += kLength) {
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + i + lookahead);
    for (int64_t k = i; k < i + kLength; k += kGroup) JoinGroups<P>(in + k, gap, out + k);
  }
  for (; i < count; i += kGroup) {
    const int64_t k = std::min(i, count - kGroup);
    for (int s = 0; s < 4; ++s) __builtin_prefetch(in + s * gap + k + lookahead);
    JoinGroups<P>(in + k, gap, out + k);
  }
}

// Joins all of a row, which has at least two groups.
template <Primitive P, typename T>
HWY_INLINE double JoinRow(const T* row, int64_t length, int64_t lookahead) {
  const Tag<float> d;
  const Tag<double> wide;
  constexpr int64_t kLanes = kGroup / 2, kParts = kLanes / hn::MaxLanes(wide);
  const Adder add;
  hn::Vec<Tag<double>> sums[2][kParts];
  for (int part = 0; part < kParts; ++part)
    sums[0][part] = sums[1][part] = hn::Set(wide, Identity<double>(P));
  const auto take = [&](const hn::Vec<decltype(d)>(&x)[4], auto& parts) HWY_ATTR {
    const auto joined = JoinFour<P>(x);
    for (int part = 0; part < kParts; ++part) {
      const auto widened = WidePart(d, joined, part);
      parts[part] = P == Primitive::kAdd ? add(parts[part], widened)
                                         : Evaluate<P>(wide, parts[part], widened);
    }
  };
  const auto take_groups = [&](const T* at, auto& parts) HWY_ATTR {
    for (int64_t k = 0; k < 2 * kGroup; k += kLine / sizeof(T))
      __builtin_prefetch(at + k + lookahead);
    hn::Vec<decltype(d)> x[4];
    LoadGroup(at, x[0], x[1]);
    LoadGroup(at + kGroup, x[2], x[3]);
    take(x, parts);
  };
  int64_t i = 0;
  for (; i + 4 * kGroup <= length; i += 4 * kGroup) {
    take_groups(row + i, sums[0]);
    take_groups(row + i + 2 * kGroup, sums[1]);
  }
  if (i + 2 * kGroup <= length) take_groups(row + std::exchange(i, i + 2 * kGroup), sums[0]);
  if (i < length) {
    // The row's last two groups, less what has been taken.
    __builtin_prefetch(row + i + lookahead);
    hn::Vec<decltype(d)> x[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const int64_t start = length - (4 - j) * kLanes;
      x[j] = hn::IfThenElse(FirstOf(d, i - start), hn::Set(d, Identity<float>(P)),
                            LoadAs(d, row + start));
    }
    take(x, sums[1]);
  }
  auto total = Evaluate<P>(wide, sums[0][0], sums[1][0]);
  if constexpr (kParts == 2)
    total = Evaluate<P>(wide, total, Evaluate<P>(wide, sums[0][1], sums[1][1]));
  double lanes[hn::MaxLanes(wide)];
  hn::StoreU(total, wide, lanes);
  for (size_t half = std::size(lanes) / 2; half > 0; half /= 2) {
    for (size_t k = 0; k < half; ++k) lanes[k] = EvaluateBinary<P>(lanes[k], lanes[k + half]);
  }
  return lanes[0];
}

// Whether all the arithmetic by which `join` fills `out` was exact.
template <Primitive P, typename Join>
HWY_INLINE bool Exactly(void* out, Join join) {
  constexpr bool kMayRound = P == Primitive::kAdd;
  if (kMayRound) TakeInexact();
  asm volatile("" : : "r"(out) : "memory");
  join();
  asm volatile("" : : "r"(out) : "memory");
  return !kMayRound || !TakeInexact();
}

// A FoldFunction, given the folds of T itself and of float32.
template <Primitive P, typename T, FoldFunction kFoldWhole, FoldFunction kFoldFloats>
void FoldByFours(const std::byte* tile, int64_t count, const Folding& folding,
                 const Strands& strands, std::byte* sums) {
  constexpr int64_t kShortestRow = 256;     // Shorter ones are better taken four at once.
  constexpr int64_t kFewestElements = 256;  // Below it, two passes cost more than they save.
  const auto* in = reinterpret_cast<const T*>(tile);
  if (const RunPattern p = PatternOf(folding, count); folding.rows && p.length >= kShortestRow) {
    double totals[kStrands * (kLargestTile / kShortestRow)];
    const auto join = [&]() HWY_ATTR {
      double* total = totals;
      for (int64_t s = 0; s < strands.count; ++s) {
        for (int64_t k = 0; k < p.kept_count; ++k, ++total) {
          *total = Identity<double>(P);
          for (int64_t r = 0; r < p.reduced_count; ++r) {
            const T* row = in + s * strands.tile_gap + p.kept[k] + p.reduced[r];
            *total = EvaluateBinary<P>(*total, JoinRow<P>(row, p.length, strands.lookahead));
          }
        }
      }
    };
    if (Exactly<P>(totals, join)) {
      for (int64_t s = 0; s < strands.count; ++s) {
        double* sum = reinterpret_cast<double*>(sums) + s * strands.sum_gap;
        for (int64_t k = 0; k < p.kept_count; ++k)
          sum[k] = EvaluateBinary<P>(sum[k], totals[s * p.kept_count + k]);
      }
      return;
    }
  } else if (strands.count == 4 && strands.sum_gap == 0 && 4 * count >= kFewestElements) {
    // The strands have the same accumulators.
    alignas(kLine) float fours[kLargestTile + kFoldSlack];
    const auto join = [&] { JoinFours<P>(in, count, strands.tile_gap, strands.lookahead, fours); };
    if (Exactly<P>(fours, join)) {
      std::fill_n(fours + count, kFoldSlack, 0);
      return kFoldFloats(reinterpret_cast<const std::byte*>(fours), count, folding, {}, sums);
    }
  }
  kFoldWhole(tile, count, folding, strands, sums);
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
