#include "kernels/cpu/simd/reductions.h"

#include <algorithm>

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

template <typename T>
ShortSumFunction ChooseShortSumOf(int64_t length) {
  using Sum = TileReducer<Primitive::kAdd, T>;
  constexpr int64_t kLanes = hn::MaxLanes(Tag<double>());
  if (length == kLanes) return Sum::template SumShortRows<1, true>;
  if (length < kLanes) return Sum::template SumShortRows<1, false>;
  return length <= 2 * kLanes ? Sum::template SumShortRows<2, false> : nullptr;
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
