#include "kernels/cpu/chain/interpreter.h"

#include <algorithm>

#include "kernels/core/scalar.h"
#include "kernels/core/shape.h"
#include "kernels/cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/chain/interpreter.cc"
#include <hwy/foreach_target.h>  // Before highway.h.
#include <hwy/highway.h>

#include "kernels/cpu/simd/convert-inl.h"
#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fanfold::kernels::cpu::HWY_NAMESPACE {

// Keeps the compiler from sharing loads and addresses among links' branches, which takes more
// registers than there are.
template <typename U>
HWY_INLINE U* Opaque(U* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// One pass through the links. A short one has only `count_` elements that matter.
template <typename T, bool kShort>
class Pass {
  using Op = Link::Op;
  using D = Tag<T>;
  using V = hn::Vec<D>;
  using Wide = hn::Vec<Tag<double>>;
  static constexpr int kVectors = 8;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kWideLanes = hn::MaxLanes(Tag<double>());
  static constexpr int kParts = kLanes / kWideLanes;  // The wide vectors that one vector becomes.

 public:
  static constexpr int64_t kLength = kVectors * kLanes;
  static_assert(kStrip % kLength == 0);

  HWY_INLINE Pass(std::byte* const* places, int64_t position, int64_t phase, int64_t count,
                  bool stream)
      : places_(places), position_(position), phase_(phase), count_(count), stream_(stream) {}

  HWY_INLINE void Interpret(const std::vector<Link>& links) {
    const Link* link = links.data();
    const Link* const end = link + links.size();
    for (V& a : a_) a = hn::Zero(D());
    do {
      if (link->load_before.index != Link::kNowhere) Load<T>(link->load_before);
      Choose<0, static_cast<int>(Op::kAddN) + 1>(link);
      Save(link);
    } while (++link != end);
  }

 private:
  // By halving, since processors predict these branches far better than a jump through a table.
  template <int kFirst, int kEnd>
  HWY_INLINE void Choose(const Link*& link) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    if constexpr (kFirst == kMiddle) {
      Do<static_cast<Op>(kFirst)>(link);
    } else if (static_cast<int>(link->op) < kMiddle) {
      Choose<kFirst, kMiddle>(link);
    } else {
      Choose<kMiddle, kEnd>(link);
    }
  }

  // Leaves `link` at the last one that it used.
  template <Op kOp>
  HWY_INLINE void Do(const Link*& link) {
    using enum Primitive;
    // clang-format off
    if constexpr (kOp == Op::kLoad) Load<T>(link->place);
    if constexpr (kOp == Op::kLoadFloat32) Load<float>(link->place);
    if constexpr (kOp == Op::kLoadFloat16) Load<Float16>(link->place);
    if constexpr (kOp == Op::kLoadBFloat16) Load<BFloat16>(link->place);
    if constexpr (kOp == Op::kLoadBool) Load<uint8_t>(link->place);
    if constexpr (kOp == Op::kStore) Store<T>(link);
    if constexpr (kOp == Op::kStoreFloat32) Store<float>(link);
    if constexpr (kOp == Op::kStoreFloat16) Store<Float16>(link);
    if constexpr (kOp == Op::kStoreBFloat16) Store<BFloat16>(link);
    if constexpr (kOp == Op::kStoreBool) Store<uint8_t>(link);
    if constexpr (kOp == Op::kNeg) for (V& a : a_) a = hn::Neg(a);
    if constexpr (kOp == Op::kAbs) for (V& a : a_) a = hn::Abs(a);
    if constexpr (kOp == Op::kSqrt) for (V& a : a_) a = hn::Sqrt(a);
    if constexpr (kOp == Op::kTwice) for (V& a : a_) a = hn::Add(a, a);
    if constexpr (kOp == Op::kSquare) for (V& a : a_) a = hn::Mul(a, a);
    if constexpr (kOp == Op::kAdd) Binary<kAdd>(link);
    if constexpr (kOp == Op::kMul) Binary<kMul>(link);
    if constexpr (kOp == Op::kSub) Binary<kSub>(link);
    if constexpr (kOp == Op::kSubReversed) Binary<kSub, true>(link);
    if constexpr (kOp == Op::kDiv) Binary<kDiv>(link);
    if constexpr (kOp == Op::kDivReversed) Binary<kDiv, true>(link);
    if constexpr (kOp == Op::kMaximum) Binary<kMaximum>(link);
    if constexpr (kOp == Op::kMaximumReversed) Binary<kMaximum, true>(link);
    if constexpr (kOp == Op::kMinimum) Binary<kMinimum>(link);
    if constexpr (kOp == Op::kMinimumReversed) Binary<kMinimum, true>(link);
    if constexpr (kOp == Op::kLess) Binary<kLess>(link);
    if constexpr (kOp == Op::kLessReversed) Binary<kLess, true>(link);
    if constexpr (kOp == Op::kLessEqual) Binary<kLessEqual>(link);
    if constexpr (kOp == Op::kLessEqualReversed) Binary<kLessEqual, true>(link);
    if constexpr (kOp == Op::kEqual) Binary<kEqual>(link);
    if constexpr (kOp == Op::kNotEqual) Binary<kNotEqual>(link);
    if constexpr (kOp == Op::kKeep) Mask<true>(link);
    if constexpr (kOp == Op::kDrop) Mask<false>(link);
    if constexpr (kOp == Op::kSelect) Select(link++);
    if constexpr (kOp == Op::kAddN) { AddN(link); link += link->extra; }
    if constexpr (kOp == Op::kAddToColumns) AddToColumns(link);
    if constexpr (kOp == Op::kAddToRow) AddToRow(link++);
    // clang-format on
  }

  HWY_INLINE void Save(const Link* link) {
    if (HWY_LIKELY(link->save_after.index == Link::kNowhere)) return;
    StoreAs<false>(D(), a_, reinterpret_cast<T*>(places_[link->save_after.index]));
  }

  template <typename U>
  HWY_INLINE U* At(Link::Place place) const {
    return Opaque(reinterpret_cast<U*>(places_[place.index] +
                                       (place.wraps ? phase_ : position_) * place.scale));
  }

  template <typename U>
  HWY_INLINE U* At(const Link* link) const {
    return At<U>(link->place);
  }

  template <typename U>
  HWY_INLINE void Load(Link::Place place) {
    const U* x = At<U>(place);
    for (int k = 0; k < kVectors; ++k) a_[k] = LoadAs(D(), x + k * kLanes);
  }

  template <typename U>
  HWY_INLINE void Store(const Link* link) {
    const bool stream = stream_ && link->extra != 0;
    if constexpr (kShort) {
      alignas(kLine) U whole[kLength];
      StoreAs<false>(D(), a_, whole);
      CopyOut(reinterpret_cast<std::byte*>(whole), count_ * sizeof(U), At<std::byte>(link), stream);
    } else if (stream) {
      StoreAs<true>(D(), a_, At<U>(link));
    } else {
      StoreAs<false>(D(), a_, At<U>(link));
    }
  }

  template <Primitive P, bool kReversed = false>
  HWY_INLINE void Binary(const Link* link) {
    const T* at = At<T>(link);
    for (int k = 0; k < kVectors; ++k) {
      const V x = hn::LoadU(D(), at + k * kLanes);
      a_[k] = kReversed ? Evaluate<P>(D(), x, a_[k]) : Evaluate<P>(D(), a_[k], x);
    }
  }

  template <bool kKeeps>
  HWY_INLINE void Mask(const Link* link) {
    const T* at = At<T>(link);
    for (int k = 0; k < kVectors; ++k) {
      const V x = hn::LoadU(D(), at + k * kLanes);
      a_[k] = kKeeps ? hn::And(a_[k], x) : hn::AndNot(a_[k], x);
    }
  }

  HWY_INLINE void Select(const Link* link) {
    const T* yes = At<T>(link);
    const T* no = At<T>(link + 1);
    for (int k = 0; k < kVectors; ++k) {
      a_[k] = hn::Or(hn::And(a_[k], hn::LoadU(D(), yes + k * kLanes)),
                     hn::AndNot(a_[k], hn::LoadU(D(), no + k * kLanes)));
    }
  }

  HWY_INLINE void AddN(const Link* link) {
    const Tag<double> wide;
    alignas(kLine) T rounded[kLength];
    for (int64_t start = 0; start < kLength; start += kVectors * kWideLanes) {
      Wide sums[kVectors];
      for (Wide& sum : sums) sum = hn::Zero(wide);
      for (int i = 0; i <= link->extra; ++i) {
        const T* x = At<T>(link + i) + start;
        for (int k = 0; k < kVectors; ++k)
          sums[k] = hn::Add(sums[k], LoadAs(wide, x + k * kWideLanes));
      }
      StoreAs<false>(wide, sums, rounded + start);
    }
    for (int k = 0; k < kVectors; ++k) a_[k] = hn::Load(D(), rounded + k * kLanes);
  }

  // Part `part` of vector `k` in float64, with zeros past the elements that matter.
  HWY_INLINE Wide Widened(int k, int part) const {
    const V a = kShort ? hn::IfThenElseZero(FirstOf(D(), count_ - k * kLanes), a_[k]) : a_[k];
    return WidePart(D(), a, part);
  }

  HWY_INLINE void AddToColumns(const Link* link) {
    const Tag<double> wide;
    const Adder add;
    double* sums = At<double>(link);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i, sums += kWideLanes)
      hn::StoreU(add(hn::LoadU(wide, sums), Widened(i / kParts, i % kParts)), wide, sums);
  }

  HWY_INLINE void AddToRow(const Link* link) {
    const Tag<double> wide;
    const Adder add;
    double* so_far = At<double>(link + 1);
    Wide sums[2] = {hn::Load(wide, so_far), hn::Load(wide, so_far + kWideLanes)};
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i)
      sums[i % 2] = add(sums[i % 2], Widened(i / kParts, i % kParts));
    for (int i = 0; i < 2; ++i) hn::Store(sums[i], wide, so_far + i * kWideLanes);
  }

  std::byte* const* const places_;
  const int64_t position_, phase_, count_;  // The phase is the position within the period.
  const bool stream_;
  V a_[kVectors];
};

double RowTotal(const double* sums) {
  const Tag<double> d;
  return hn::GetLane(
      hn::SumOfLanes(d, hn::Add(hn::Load(d, sums), hn::Load(d, sums + hn::Lanes(d)))));
}

// Out of line, since its calls would push the running value out of the registers in whole passes.
template <typename T>
HWY_NOINLINE void RunShortPass(const Chain& chain, std::byte* const* places, int64_t position,
                               int64_t phase, int64_t end, bool stream) {
  Pass<T, true>(places, position, phase, end - position, stream).Interpret(chain.links);
}

template <typename T>
void RunChain(const Chain& chain, std::byte* const* places, int64_t position, int64_t end,
              bool stream) {
  constexpr int64_t kLength = Pass<T, false>::kLength;
  constexpr int64_t kRowSums = 2 * hn::MaxLanes(Tag<double>());
  const auto sums = [&](const Link& link) {
    return reinterpret_cast<double*>(places[link.place.index]);
  };
  ForEachRowSum(chain, [&](const Link* link) { std::fill_n(sums(link[1]), kRowSums, 0); });
  int64_t phase = 0;
  for (; position + kLength <= end; position += kLength) {
    for (const auto& [place, distance] : chain.prefetched) {
      const std::byte* ahead = places[place.index] + position * place.scale + distance;
      constexpr int64_t kLines = CeilDiv(kLength * sizeof(T), kLine);
      for (int64_t i = 0; i < kLines; ++i)
        __builtin_prefetch(ahead + i * (kLength / kLines * place.scale));
    }
    Pass<T, false>(places, position, phase, kLength, stream).Interpret(chain.links);
    phase = phase + kLength == chain.period ? 0 : phase + kLength;
  }
  if (position < end) RunShortPass<T>(chain, places, position, phase, end, stream);
  ForEachRowSum(chain, [&](const Link* link) { *sums(*link) += RowTotal(sums(link[1])); });
}

Chain::Function ChooseInterpreter(DType dtype) {
  return dtype == DType::kFloat32 ? RunChain<float> : RunChain<double>;
}

}  // namespace fanfold::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fanfold::kernels::cpu {

HWY_EXPORT(ChooseInterpreter);

Chain::Function ChooseInterpreter(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseInterpreter)(dtype);
}

}  // namespace fanfold::kernels::cpu
#endif
