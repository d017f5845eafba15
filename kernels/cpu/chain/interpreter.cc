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

// Keeps the compiler from sharing loads and addresses among the ops' branches, which would take
// more registers than there are.
template <typename U>
HWY_INLINE U* Opaque(U* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Takes one group of kVectors vectors through a chain's instructions. In a short group, only the
// first `count_` elements belong to the tile.
template <typename T, bool kShort>
class VectorGroup {
  using Op = ChainInstruction::Op;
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

  HWY_INLINE VectorGroup(std::byte* const* places, int64_t position, int64_t period_position,
                         int64_t count, bool stream)
      : places_(places),
        position_(position),
        period_position_(period_position),
        count_(count),
        stream_(stream) {}

  HWY_INLINE void Interpret(const std::vector<ChainInstruction>& instructions) {
    const ChainInstruction* instruction = instructions.data();
    const ChainInstruction* const end = instruction + instructions.size();
    for (V& a : a_) a = hn::Zero(D());
    do {
      if (instruction->load_before.index != ChainInstruction::kNowhere)
        Load<T>(instruction->load_before);
      Dispatch<0, static_cast<int>(Op::kAddN) + 1>(instruction);
      Save(instruction);
    } while (++instruction != end);
  }

 private:
  // Dispatches by binary search, since processors predict these branches far better than a jump
  // through a table.
  template <int kFirst, int kEnd>
  HWY_INLINE void Dispatch(const ChainInstruction*& instruction) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    if constexpr (kFirst == kMiddle) {
      Execute<static_cast<Op>(kFirst)>(instruction);
    } else if (static_cast<int>(instruction->op) < kMiddle) {
      Dispatch<kFirst, kMiddle>(instruction);
    } else {
      Dispatch<kMiddle, kEnd>(instruction);
    }
  }

  // Leaves `instruction` at the last one that the op used.
  template <Op kOp>
  HWY_INLINE void Execute(const ChainInstruction*& instruction) {
    using enum Primitive;
    // clang-format off
    if constexpr (kOp == Op::kLoad) Load<T>(instruction->place);
    if constexpr (kOp == Op::kLoadFloat32) Load<float>(instruction->place);
    if constexpr (kOp == Op::kLoadFloat16) Load<Float16>(instruction->place);
    if constexpr (kOp == Op::kLoadBFloat16) Load<BFloat16>(instruction->place);
    if constexpr (kOp == Op::kLoadBool) Load<uint8_t>(instruction->place);
    if constexpr (kOp == Op::kStore) Store<T>(instruction);
    if constexpr (kOp == Op::kStoreFloat32) Store<float>(instruction);
    if constexpr (kOp == Op::kStoreFloat16) Store<Float16>(instruction);
    if constexpr (kOp == Op::kStoreBFloat16) Store<BFloat16>(instruction);
    if constexpr (kOp == Op::kStoreBool) Store<uint8_t>(instruction);
    if constexpr (kOp == Op::kNeg) for (V& a : a_) a = hn::Neg(a);
    if constexpr (kOp == Op::kAbs) for (V& a : a_) a = hn::Abs(a);
    if constexpr (kOp == Op::kSqrt) for (V& a : a_) a = hn::Sqrt(a);
    if constexpr (kOp == Op::kTwice) for (V& a : a_) a = hn::Add(a, a);
    if constexpr (kOp == Op::kSquare) for (V& a : a_) a = hn::Mul(a, a);
    if constexpr (kOp == Op::kAdd) Binary<kAdd>(instruction);
    if constexpr (kOp == Op::kMul) Binary<kMul>(instruction);
    if constexpr (kOp == Op::kSub) Binary<kSub>(instruction);
    if constexpr (kOp == Op::kSubReversed) Binary<kSub, true>(instruction);
    if constexpr (kOp == Op::kDiv) Binary<kDiv>(instruction);
    if constexpr (kOp == Op::kDivReversed) Binary<kDiv, true>(instruction);
    if constexpr (kOp == Op::kMaximum) Binary<kMaximum>(instruction);
    if constexpr (kOp == Op::kMaximumReversed) Binary<kMaximum, true>(instruction);
    if constexpr (kOp == Op::kMinimum) Binary<kMinimum>(instruction);
    if constexpr (kOp == Op::kMinimumReversed) Binary<kMinimum, true>(instruction);
    if constexpr (kOp == Op::kLess) Binary<kLess>(instruction);
    if constexpr (kOp == Op::kLessReversed) Binary<kLess, true>(instruction);
    if constexpr (kOp == Op::kLessEqual) Binary<kLessEqual>(instruction);
    if constexpr (kOp == Op::kLessEqualReversed) Binary<kLessEqual, true>(instruction);
    if constexpr (kOp == Op::kEqual) Binary<kEqual>(instruction);
    if constexpr (kOp == Op::kNotEqual) Binary<kNotEqual>(instruction);
    if constexpr (kOp == Op::kZeroUnless) Mask<true>(instruction);
    if constexpr (kOp == Op::kZeroWhere) Mask<false>(instruction);
    if constexpr (kOp == Op::kSelect) Select(instruction++);
    if constexpr (kOp == Op::kAddN) { AddN(instruction); instruction += instruction->extra; }
    if constexpr (kOp == Op::kAddToColumns) AddToColumns(instruction);
    if constexpr (kOp == Op::kAddToRow) AddToRow(instruction++);
    // clang-format on
  }

  HWY_INLINE void Save(const ChainInstruction* instruction) {
    if (HWY_LIKELY(instruction->save_after.index == ChainInstruction::kNowhere)) return;
    StoreAs<false>(D(), a_, reinterpret_cast<T*>(places_[instruction->save_after.index]));
  }

  template <typename U>
  HWY_INLINE U* At(ChainInstruction::Place place) const {
    return Opaque(reinterpret_cast<U*>(places_[place.index] +
                                       (place.wraps ? period_position_ : position_) * place.scale));
  }

  template <typename U>
  HWY_INLINE U* At(const ChainInstruction* instruction) const {
    return At<U>(instruction->place);
  }

  template <typename U>
  HWY_INLINE void Load(ChainInstruction::Place place) {
    const U* x = At<U>(place);
    for (int k = 0; k < kVectors; ++k) a_[k] = LoadAs(D(), x + k * kLanes);
  }

  template <typename U>
  HWY_INLINE void Store(const ChainInstruction* instruction) {
    const bool stream = stream_ && instruction->extra != 0;
    if constexpr (kShort) {
      alignas(kCacheLine) U whole[kLength];
      StoreAs<false>(D(), a_, whole);
      CopyOut(reinterpret_cast<std::byte*>(whole), count_ * sizeof(U), At<std::byte>(instruction),
              stream);
    } else if (stream) {
      StoreAs<true>(D(), a_, At<U>(instruction));
    } else {
      StoreAs<false>(D(), a_, At<U>(instruction));
    }
  }

  template <Primitive P, bool kReversed = false>
  HWY_INLINE void Binary(const ChainInstruction* instruction) {
    const T* at = At<T>(instruction);
    for (int k = 0; k < kVectors; ++k) {
      const V x = hn::LoadU(D(), at + k * kLanes);
      a_[k] = kReversed ? Evaluate<P>(D(), x, a_[k]) : Evaluate<P>(D(), a_[k], x);
    }
  }

  template <bool kZeroUnless>
  HWY_INLINE void Mask(const ChainInstruction* instruction) {
    const T* at = At<T>(instruction);
    for (int k = 0; k < kVectors; ++k) {
      const V x = hn::LoadU(D(), at + k * kLanes);
      a_[k] = kZeroUnless ? hn::And(a_[k], x) : hn::AndNot(a_[k], x);
    }
  }

  HWY_INLINE void Select(const ChainInstruction* instruction) {
    const T* yes = At<T>(instruction);
    const T* no = At<T>(instruction + 1);
    for (int k = 0; k < kVectors; ++k) {
      a_[k] = hn::Or(hn::And(a_[k], hn::LoadU(D(), yes + k * kLanes)),
                     hn::AndNot(a_[k], hn::LoadU(D(), no + k * kLanes)));
    }
  }

  HWY_INLINE void AddN(const ChainInstruction* instruction) {
    const Tag<double> wide;
    alignas(kCacheLine) T rounded[kLength];
    for (int64_t start = 0; start < kLength; start += kVectors * kWideLanes) {
      Wide sums[kVectors];
      for (Wide& sum : sums) sum = hn::Zero(wide);
      for (int i = 0; i <= instruction->extra; ++i) {
        const T* x = At<T>(instruction + i) + start;
        for (int k = 0; k < kVectors; ++k)
          sums[k] = hn::Add(sums[k], LoadAs(wide, x + k * kWideLanes));
      }
      StoreAs<false>(wide, sums, rounded + start);
    }
    for (int k = 0; k < kVectors; ++k) a_[k] = hn::Load(D(), rounded + k * kLanes);
  }

  // Returns part `part` of vector `k` as float64, with zeros past the end of a short group.
  HWY_INLINE Wide Widened(int k, int part) const {
    const V a = kShort ? hn::IfThenElseZero(FirstLanes(D(), count_ - k * kLanes), a_[k]) : a_[k];
    return WidePart(D(), a, part);
  }

  HWY_INLINE void AddToColumns(const ChainInstruction* instruction) {
    const Tag<double> wide;
    const FmaAdder add;
    double* sums = At<double>(instruction);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i, sums += kWideLanes)
      hn::StoreU(add(hn::LoadU(wide, sums), Widened(i / kParts, i % kParts)), wide, sums);
  }

  HWY_INLINE void AddToRow(const ChainInstruction* instruction) {
    const Tag<double> wide;
    const FmaAdder add;
    double* so_far = At<double>(instruction + 1);
    Wide sums[2] = {hn::Load(wide, so_far), hn::Load(wide, so_far + kWideLanes)};
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i)
      sums[i % 2] = add(sums[i % 2], Widened(i / kParts, i % kParts));
    for (int i = 0; i < 2; ++i) hn::Store(sums[i], wide, so_far + i * kWideLanes);
  }

  std::byte* const* const places_;
  const int64_t position_, period_position_, count_;
  const bool stream_;
  V a_[kVectors];
};

double RowTotal(const double* sums) {
  const Tag<double> d;
  return hn::GetLane(
      hn::SumOfLanes(d, hn::Add(hn::Load(d, sums), hn::Load(d, sums + hn::Lanes(d)))));
}

// This is out of line, since its calls would force the running value out of registers in whole
// groups too.
template <typename T>
HWY_NOINLINE void RunShortGroup(const Chain& chain, std::byte* const* places, int64_t position,
                                int64_t period_position, int64_t end, bool stream) {
  VectorGroup<T, true>(places, position, period_position, end - position, stream)
      .Interpret(chain.instructions);
}

template <typename T>
void RunChain(const Chain& chain, std::byte* const* places, int64_t position, int64_t end,
              bool stream) {
  constexpr int64_t kLength = VectorGroup<T, false>::kLength;
  constexpr int64_t kRowSums = 2 * hn::MaxLanes(Tag<double>());
  const auto sums = [&](const ChainInstruction& instruction) {
    return reinterpret_cast<double*>(places[instruction.place.index]);
  };
  ForEachRowSum(chain, [&](const ChainInstruction* instruction) {
    std::fill_n(sums(instruction[1]), kRowSums, 0);
  });
  int64_t period_position = 0;
  for (; position + kLength <= end; position += kLength) {
    for (const auto& [place, distance] : chain.prefetched) {
      const std::byte* ahead = places[place.index] + position * place.scale + distance;
      constexpr int64_t kLines = CeilDiv(kLength * sizeof(T), kCacheLine);
      for (int64_t i = 0; i < kLines; ++i)
        __builtin_prefetch(ahead + i * (kLength / kLines * place.scale));
    }
    VectorGroup<T, false>(places, position, period_position, kLength, stream)
        .Interpret(chain.instructions);
    period_position = period_position + kLength == chain.period ? 0 : period_position + kLength;
  }
  if (position < end) RunShortGroup<T>(chain, places, position, period_position, end, stream);
  ForEachRowSum(chain, [&](const ChainInstruction* instruction) {
    *sums(*instruction) += RowTotal(sums(instruction[1]));
  });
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
