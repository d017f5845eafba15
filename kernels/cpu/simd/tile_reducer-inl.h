// The loops that reduce a tile into accumulators, compiled once for each target. There is one for
// each pattern of axes:
//
//   ShortRows        [K, S] -> [K]        for a small S
//   LongRows         [K, S] -> [K]        for a large S, in one tile
//   InterleavedRows  [K, S] -> [K]        for a large S, in four tiles at once
//   Columns          [S, K] -> [K]        where a tile is one row of K
//   ColumnRuns       [A, S, B] -> [A, B]  where a tile holds several runs of B

#if defined(FANFOLD_KERNELS_CPU_SIMD_TILE_REDUCER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FANFOLD_KERNELS_CPU_SIMD_TILE_REDUCER_INL_H_
#undef FANFOLD_KERNELS_CPU_SIMD_TILE_REDUCER_INL_H_
#else
#define FANFOLD_KERNELS_CPU_SIMD_TILE_REDUCER_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "kernels/common/arithmetic.h"
#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/math-inl.h"
#include "kernels/cpu/simd/reductions.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// Each loop is compiled 14 times for each target, so the size of its code sets the time of the
// build. Loops over a remainder are therefore marked `unroll 1`, since the compiler would copy
// their bodies for every possible count. The loops over whole cache lines must stay unrolled.
//
// P is kAdd, kMaximum or kMinimum, and T is the type of the tile's elements.
template <Primitive P, typename T>
class TileReducer {
  template <Primitive, typename>
  friend class TileReducer;

  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  using D = Tag<Wide>;
  using V = hn::Vec<D>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kLineLength = kCacheLine / sizeof(T);

  // Whole cache lines are read in vectors of the target's full width.
  using LineD = FullTag<Wide>;
  using LineV = hn::Vec<LineD>;
  static constexpr int64_t kLineLanes = hn::MaxLanes(LineD());
  static constexpr int64_t kLineVectors = kLineLength / kLineLanes;
  static_assert(kLanes <= kReduceOverrun && kInterleaveWays == 4);

  // From this length on, it is faster to read a row in quarters than together with its neighbours.
  static constexpr int64_t kLongRow = 128;

 public:
  // A ReduceFunction.
  static HWY_NOINLINE void Reduce(const std::byte* tile, int64_t count,
                                  const ReductionLayout& layout, const Interleave& interleave,
                                  std::byte* accumulators) {
    const auto* in = reinterpret_cast<const T*>(tile);
    auto* sums = reinterpret_cast<Wide*>(accumulators);
    const auto [ways, gap, sum_gap, lookahead] = interleave;
    const TileReducer reducer(lookahead);
    const RunPattern pattern = PatternOf(layout, count);
    if (layout.rows && layout.length != 0 &&
        layout.length < (ways > 1 ? 2 * kLineLength : kLongRow)) {
      reducer.ShortRows(in, pattern, interleave, sums);
    } else if (layout.rows && ways > 1) {
      reducer.InterleavedRows(in, pattern, interleave, sums);
    } else if (!layout.rows && layout.length == 0 && ways > 1 && sum_gap == 0) {
      Columns<kInterleaveWays>(in, count, gap, lookahead, sums);
    } else {
      for (int s = 0; s < ways; ++s, in += gap, sums += sum_gap) {
        if (layout.rows) {
          reducer.LongRows(in, pattern, sums);
        } else if (layout.length == 0) {
          Columns<1>(in, count, 0, lookahead, sums);
        } else {
          ColumnRuns(in, pattern, lookahead, sums);
        }
      }
    }
  }

 private:
  HWY_INLINE explicit TileReducer(int64_t lookahead)
      : identity_(hn::Set(D(), Identity<Wide>(P))), lookahead_(lookahead) {}

  static HWY_INLINE V Combine(V a, V b) { return Evaluate<P>(D(), a, b); }

  // The same as Combine, but faster where `x` has just been converted; see FmaAdder.
  HWY_INLINE V Accumulate(V sum, V x) const {
    if constexpr (P == Primitive::kAdd && sizeof(T) < 8 && !std::is_integral_v<T>) {
      return add_(sum, x);
    } else {
      return Combine(sum, x);
    }
  }

  HWY_INLINE LineV AccumulateFull(LineV sum, LineV x) const {
    if constexpr (P == Primitive::kAdd && sizeof(T) < 8 && !std::is_integral_v<T>) {
      return add_full_(sum, x);
    } else {
      return Evaluate<P>(LineD(), sum, x);
    }
  }

  static HWY_INLINE V Halved(LineV x) {
    if constexpr (kLineLanes == kLanes) {
      return x;
    } else {
      return Combine(LowerHalf(D(), x), UpperHalf(D(), x));
    }
  }

  HWY_INLINE void LoadLine(const T* at, LineV (&line)[kLineVectors]) const {
    __builtin_prefetch(at + lookahead_);
    if constexpr (kLineVectors == 1) {
      line[0] = LoadAs(LineD(), at);
    } else {
      for (int64_t k = 0; k < kLineVectors; k += 2)
        LoadTwoAs(LineD(), at + k * kLineLanes, line[k], line[k + 1]);
    }
  }

  // Keeps the first `count` lanes of `x`, and sets the rest to the identity.
  HWY_INLINE V MaskFirst(int64_t count, V x) const {
    return hn::IfThenElse(FirstLanes(D(), count), x, identity_);
  }

  static HWY_INLINE void CombineInto(Wide* sums, V x) {
    hn::StoreU(Combine(hn::LoadU(D(), sums), x), D(), sums);
  }

  // Lane i of the result combines all lanes of v[i].
  static HWY_INLINE V HorizontalTotals(const V* v) {
    const D d;
    if constexpr (kLanes == 1) {
      return v[0];
    } else {
      const V low = Combine(InterleaveLower(d, v[0], v[1]), InterleaveUpper(d, v[0], v[1]));
      if constexpr (kLanes == 2) {
        return low;
      } else {
        const V high = Combine(InterleaveLower(d, v[2], v[3]), InterleaveUpper(d, v[2], v[3]));
        return Combine(ConcatUpperLower(d, high, low), ConcatLowerUpper(d, high, low));
      }
    }
  }

  static HWY_INLINE void StoreTotals(const V (&rows)[4], Wide (&totals)[4]) {
    for (int j = 0; j < 4; j += kLanes) hn::StoreU(HorizontalTotals(rows + j), D(), totals + j);
  }

  // Accumulates `length` elements from each of four addresses into the lanes of that address's
  // vector.
  HWY_INLINE void FourRows(const T* const (&at)[4], int64_t start, int64_t length,
                           V (&rows)[4]) const {
    const D d;
    const int64_t end = start + length;
    int64_t i = start;
    if (length >= kLineLength) {
      const LineV identity = hn::Set(LineD(), Identity<Wide>(P));
      LineV sums[4] = {identity, identity, identity, identity};
      for (; i + kLineLength <= end; i += kLineLength) {
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          LineV line[kLineVectors];
          LoadLine(at[j] + i, line);
          for (int64_t k = 1; k < kLineVectors; ++k) line[0] = AccumulateFull(line[0], line[k]);
          sums[j] = AccumulateFull(sums[j], line[0]);
        }
      }
      for (int j = 0; j < 4; ++j) rows[j] = Combine(rows[j], Halved(sums[j]));
    }
#pragma GCC unroll 1
    for (; i + kLanes <= end; i += kLanes) {
      for (int j = 0; j < 4; ++j) rows[j] = Accumulate(rows[j], LoadAs(d, at[j] + i));
    }
    if (kLanes == 1 || i == end) return;
    for (int j = 0; j < 4; ++j)
      rows[j] = Accumulate(rows[j], MaskFirst(end - i, LoadAs(d, at[j] + i)));
  }

  // Reads each row as four quarters at once.
  HWY_INLINE void LongRows(const T* in, const RunPattern& p, Wide* sums) const {
    const int64_t quarter = p.length / (4 * kLanes) * kLanes;
    for (int64_t k = 0; k < p.kept_count; ++k) {
      const T* row = in + p.kept[k];
      V rows[4] = {identity_, identity_, identity_, identity_};
      for (int64_t r = 0; r < p.reduced_count; ++r) {
        FourRows({row, row + quarter, row + 2 * quarter, row + 3 * quarter}, p.reduced[r], quarter,
                 rows);
#pragma GCC unroll 1
        for (int64_t i = 4 * quarter; i < p.length; i += kLanes)
          rows[0] = Combine(rows[0], MaskFirst(p.length - i, LoadAs(D(), row + p.reduced[r] + i)));
      }
      Wide totals[4];
      StoreTotals(rows, totals);
      const auto combine = EvaluateBinary<P, Wide>;
      sums[k] =
          combine(sums[k], combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])));
    }
  }

  // Reads each row together with the same row of the other interleaved tiles.
  HWY_INLINE void InterleavedRows(const T* in, const RunPattern& p, const Interleave& interleave,
                                  Wide* sums) const {
    const int64_t gap = interleave.tile_gap;
    // Runs are read in the order of memory. The exception is float64, where a tile may make only
    // one addition to each sum.
    const int64_t together = sizeof(T) == 8 ? p.reduced_count : 1;
    for (int64_t first = 0; first < p.reduced_count; first += together) {
      for (int64_t k = 0; k < p.kept_count; ++k) {
        const T* row = in + p.kept[k];
        V rows[4] = {identity_, identity_, identity_, identity_};
        for (int64_t r = first; r < first + together; ++r)
          FourRows({row, row + gap, row + 2 * gap, row + 3 * gap}, p.reduced[r], p.length, rows);
        Wide totals[4];
        StoreTotals(rows, totals);
        for (int s = 0; s < kInterleaveWays; ++s) {
          Wide& sum = sums[k + s * interleave.sum_gap];
          sum = EvaluateBinary<P>(sum, totals[s]);
        }
      }
    }
  }

  // Reads four neighbouring rows at a time, so that their totals fill a vector.
  HWY_INLINE void ShortRows(const T* in, const RunPattern p, const Interleave interleave,
                            Wide* sums) const {
    int64_t k = 0;
    if (p.length <= kLanes && p.kept[p.kept_count - 1] == (p.kept_count - 1) * p.length &&
        p.reduced_count == 1) {
      const auto used = FirstLanes(D(), p.length);
      for (; k + kLanes <= p.kept_count; k += kLanes) {
        for (int s = 0; s < interleave.ways; ++s) {
          const T* row = in + s * interleave.tile_gap + k * p.length;
          __builtin_prefetch(row + lookahead_);
          V rows[kLanes];
          for (int j = 0; j < kLanes; ++j)
            rows[j] = hn::IfThenElse(used, LoadAs(D(), row + j * p.length), identity_);
          CombineInto(sums + s * interleave.sum_gap + k, HorizontalTotals(rows));
        }
      }
    }
    for (; k < p.kept_count; k += 4) {
      const T* at[4];
      for (int j = 0; j < 4; ++j) at[j] = in + p.kept[std::min(k + j, p.kept_count - 1)];
      for (int s = 0; s < interleave.ways; ++s) {
        if (p.length < kLineLength)
          __builtin_prefetch(at[0] + s * interleave.tile_gap + lookahead_);
        V rows[4] = {identity_, identity_, identity_, identity_};
        for (int64_t r = 0; r < p.reduced_count; ++r)
          FourRows(at, s * interleave.tile_gap + p.reduced[r], p.length, rows);
        for (int j = 0; j < 4 && k + j < p.kept_count; j += kLanes) {
          const V totals = HorizontalTotals(rows + j);
          CombineInto(sums + s * interleave.sum_gap + k + j,
                      k + 4 <= p.kept_count ? totals : MaskFirst(p.kept_count - k - j, totals));
        }
      }
    }
  }

  // Accumulates one cache line of elements, each into a lane of its own.
  HWY_INLINE void AccumulateLine(const T* at, LineV (&sums)[kLineVectors]) const {
    LineV line[kLineVectors];
    LoadLine(at, line);
    for (int64_t k = 0; k < kLineVectors; ++k) sums[k] = AccumulateFull(sums[k], line[k]);
  }

  // Reduces S tiles of `length` elements, which lie `gap` apart, into `length` sums.
  template <int S>
  static HWY_NOINLINE void Columns(const T* in, int64_t length, int64_t gap, int64_t lookahead,
                                   Wide* sums) {
    const D d;
    const TileReducer reducer(lookahead);
    int64_t i = 0;
    for (; i + kLineLength <= length; i += kLineLength) {
      LineV line[kLineVectors];
      for (int64_t k = 0; k < kLineVectors; ++k)
        line[k] = hn::LoadU(LineD(), sums + i + k * kLineLanes);
#pragma GCC unroll 4
      for (int s = 0; s < S; ++s) reducer.AccumulateLine(in + s * gap + i, line);
      for (int64_t k = 0; k < kLineVectors; ++k)
        hn::StoreU(line[k], LineD(), sums + i + k * kLineLanes);
    }
#pragma GCC unroll 1
    for (; i < length; i += kLanes) {
      V sum = LoadAs(d, in + i);
      for (int s = 1; s < S; ++s) sum = Combine(sum, LoadAs(d, in + s * gap + i));
      CombineInto(sums + i, reducer.MaskFirst(length - i, sum));
    }
  }

  // Reduces runs of columns. The totals of one run spill over into those of the next, which
  // overwrite them.
  static HWY_NOINLINE void ColumnRuns(const T* in, const RunPattern p, int64_t lookahead,
                                      Wide* sums) {
    const D d;
    const TileReducer reducer(lookahead);
    Wide totals[kMaxTileSize / 2 + kReduceOverrun];
    Wide* out = totals;
    for (int64_t k = 0; k < p.kept_count; ++k, out += p.length) {
      const T* run = in + p.kept[k];
      int64_t i = 0;
      for (; i + kLineLength <= p.length; i += kLineLength) {
        LineV line[kLineVectors];
        for (LineV& sum : line) sum = hn::Set(LineD(), Identity<Wide>(P));
        for (int64_t r = 0; r < p.reduced_count; ++r)
          reducer.AccumulateLine(run + i + p.reduced[r], line);
        for (int64_t j = 0; j < kLineVectors; ++j)
          hn::StoreU(line[j], LineD(), out + i + j * kLineLanes);
      }
#pragma GCC unroll 1
      for (; i < p.length; i += kLanes) hn::StoreU(reducer.ColumnVector(run + i, p), d, out + i);
    }
    TileReducer<P, Wide>::template Columns<1>(totals, out - totals, 0, 0, sums);
  }

  // Reduces one vector of columns over all the reduced offsets.
  HWY_INLINE V ColumnVector(const T* at, const RunPattern& p) const {
    const D d;
    const int32_t* offset = p.reduced + 1;
    const int32_t* const end = p.reduced + p.reduced_count;
    __builtin_prefetch(at + lookahead_);
    V sum = LoadAs(d, at);
    for (; end - offset >= 4; offset += 4) {
      __builtin_prefetch(at + offset[1] + lookahead_);
      __builtin_prefetch(at + offset[3] + lookahead_);
      if (2 * p.length > kLineLength) {
        __builtin_prefetch(at + offset[0] + lookahead_);
        __builtin_prefetch(at + offset[2] + lookahead_);
      }
      const V first = Accumulate(LoadAs(d, at + offset[0]), LoadAs(d, at + offset[1]));
      const V second = Accumulate(LoadAs(d, at + offset[2]), LoadAs(d, at + offset[3]));
      sum = Combine(sum, Accumulate(first, second));
    }
    for (int i = 0; i < 3 && offset + i < end; ++i)
      sum = Accumulate(sum, LoadAs(d, at + offset[i]));
    return sum;
  }

  const FmaAdder<Tag<double>> add_;
  const FmaAdder<FullTag<double>> add_full_;
  const V identity_;
  const int64_t lookahead_;
};

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
