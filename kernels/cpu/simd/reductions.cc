#include "kernels/cpu/simd/reductions.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/reductions.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/exact_f32_sum-inl.h"
#include "kernels/cpu/simd/tile_reducer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

template <Primitive P, typename T>
ReduceFunction ReduceFunctionOf() {
  if constexpr (kIsHalf<T> || (std::is_same_v<T, float> && P != Primitive::kAdd)) {
    return ReduceThroughFloat32<P, T, TileReducer<P, T>::Reduce, TileReducer<P, float>::Reduce>;
  }
  return TileReducer<P, T>::Reduce;
}

template <typename T>
ReduceFunction ChooseReduceOf(Primitive reduction) {
  if (reduction == Primitive::kMax) return ReduceFunctionOf<Primitive::kMaximum, T>();
  if (reduction == Primitive::kMin) return ReduceFunctionOf<Primitive::kMinimum, T>();
  return ReduceFunctionOf<Primitive::kAdd, T>();
}

// A ShortSumFunction. Each lane takes a row, so no sum runs across lanes.
template <int kLength, typename T>
void SumShortRows(const std::byte* tile, int64_t rows, const Interleave& interleave, bool stream,
                  std::byte* result) {
  const FullTag<T> d;
  const FullTag<double> wide;
  const FmaAdder<FullTag<double>> add;
  constexpr int64_t kLanes = hn::MaxLanes(d), kParts = kLanes / hn::MaxLanes(wide);
  const auto [ways, gap, sum_gap, lookahead] = interleave;
  const auto* in = reinterpret_cast<const T*>(tile);
  auto* out = reinterpret_cast<T*>(result);
  stream = stream && (reinterpret_cast<uintptr_t>(out) | sum_gap * sizeof(T)) % kCacheLine == 0;
  int64_t k = 0;
  for (; k + kLanes <= rows; k += kLanes) {
    for (int s = 0; s < ways; ++s) {
      const T* row = in + s * gap + k * kLength;
      for (int64_t i = 0; i < kLength * kLanes; i += kCacheLine / sizeof(T))
        __builtin_prefetch(row + i + lookahead);
      if (!stream) __builtin_prefetch(out + s * sum_gap + k + lookahead / kLength);
      hn::Vec<FullTag<T>> x[4];
      if constexpr (kLength == 2) hn::LoadInterleaved2(d, row, x[0], x[1]);
      if constexpr (kLength == 3) hn::LoadInterleaved3(d, row, x[0], x[1], x[2]);
      if constexpr (kLength == 4) hn::LoadInterleaved4(d, row, x[0], x[1], x[2], x[3]);
      hn::Vec<FullTag<double>> sums[kParts];
      for (int part = 0; part < kParts; ++part) {
        sums[part] = hn::Zero(wide);
        for (int i = 0; i < kLength; ++i) sums[part] = add(sums[part], WidePart(d, x[i], part));
      }
      T* const at = out + s * sum_gap + k;
      stream ? StoreAs<true>(wide, sums, at) : StoreAs<false>(wide, sums, at);
    }
  }
  for (; k < rows; ++k) {
    for (int s = 0; s < ways; ++s) {
      const T* row = in + s * gap + k * kLength;
      out[s * sum_gap + k] = static_cast<T>(std::accumulate(row, row + kLength, 0.0));
    }
  }
}

template <typename T>
ShortSumFunction ChooseShortSumOf(int64_t length) {
  if (length == 2) return SumShortRows<2, T>;
  if (length == 3) return SumShortRows<3, T>;
  return length == 4 ? SumShortRows<4, T> : nullptr;
}

ShortSumFunction ChooseShortSum(DType dtype, int64_t length) {
  if (dtype == DType::kFloat32) return ChooseShortSumOf<float>(length);
  return dtype == DType::kFloat64 ? ChooseShortSumOf<double>(length) : nullptr;
}

ReduceFunction ChooseReduce(Primitive reduction, DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return ReduceFunctionOf<Primitive::kAdd, Float16>();
    case DType::kBFloat16:
      return ReduceFunctionOf<Primitive::kAdd, BFloat16>();
    case DType::kFloat32:
      return ChooseReduceOf<float>(reduction);
    case DType::kFloat64:
      return ChooseReduceOf<double>(reduction);
    case DType::kInt32:
      return ChooseReduceOf<int32_t>(reduction);
    default:
      return ChooseReduceOf<int64_t>(reduction);
  }
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseReduce);
HWY_EXPORT(ChooseShortSum);

ShortSumFunction ChooseShortSum(DType dtype, int64_t length) {
  return HWY_DYNAMIC_DISPATCH(ChooseShortSum)(dtype, length);
}

ReduceFunction ChooseReduce(Primitive reduction, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseReduce)(reduction, dtype);
}

void ResetSums(Primitive reduction, DType dtype, int64_t count, std::byte* sums) {
  const Primitive extreme =
      reduction == Primitive::kMax ? Primitive::kMaximum : Primitive::kMinimum;
  if (reduction == Primitive::kSum || reduction == Primitive::kMean) {
    std::fill_n(sums, count * 8, std::byte{0});
  } else if (IsFloat(dtype)) {
    std::fill_n(reinterpret_cast<double*>(sums), count, Identity<double>(extreme));
  } else {
    std::fill_n(reinterpret_cast<int64_t*>(sums), count, Identity<int64_t>(extreme));
  }
}

}  // namespace fanfold::kernels::cpu
#endif
