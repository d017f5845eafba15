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

// Elsewhere, Highway's BlendedStore may also write the lanes that its mask leaves out.
inline constexpr bool kHasMaskedStore = HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX3;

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
  using D = FullTag<T>;
  using V = hn::Vec<D>;
  using Wide = hn::Vec<FullTag<double>>;
  static constexpr int kVectors = 8;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kWideLanes = hn::MaxLanes(FullTag<double>());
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

  // A burst of prefetches would stall, and then leave memory idle. So each instruction makes a few.
  HWY_INLINE void Interpret(const Chain& chain) {
    const ChainInstruction* instruction = chain.instructions.data();
    const ChainInstruction* const end = instruction + chain.instructions.size();
    int64_t prefetched = kShort || chain.prefetched.empty() ? kLength : 0;
    for (V& a : a_) a = hn::Zero(D());
    do {
      if (prefetched < kLength) PrefetchPart(chain, prefetched);
      if (instruction->load_before.index != ChainInstruction::kNowhere)
        Load<T>(instruction->load_before);
      Dispatch<0, static_cast<int>(Op::kAddN) + 1>(instruction);
      Save(instruction);
    } while (++instruction != end);
    while (prefetched < kLength) PrefetchPart(chain, prefetched);
  }

 private:
  // Prefetches for the group's next two cache lines, and counts their elements in `done`.
  HWY_INLINE void PrefetchPart(const Chain& chain, int64_t& done) const {
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    for (const auto& [place, distance] : chain.prefetched) {
      const std::byte* ahead = places_[place.index] + (position_ + done) * place.scale + distance;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + kLine * place.scale);
    }
    done += 2 * kLine;
  }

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
    if constexpr (kOp == Op::kPlusZero) for (V& a : a_) a = hn::Add(a, hn::Zero(D()));
    if constexpr (kOp == Op::kExp) Transcendental<kExp>();
    if constexpr (kOp == Op::kTanh) Transcendental<kTanh>();
    if constexpr (kOp == Op::kCall) Call(instruction);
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
    if constexpr (std::is_same_v<U, T>) {
      Combine(place, [](V /*a*/, V x) HWY_ATTR { return x; });
    } else {
      const U* x = At<U>(place);
      for (int k = 0; k < kVectors; ++k) a_[k] = LoadAs(D(), x + k * kLanes);
    }
  }

  // a = function(a, x)
  template <typename Function>
  HWY_INLINE void Combine(ChainInstruction::Place place, Function function) {
    if (place.broadcast) {
      const V x = hn::Set(D(), *reinterpret_cast<const T*>(places_[place.index]));
      for (V& a : a_) a = function(a, x);
    } else {
      const T* at = At<T>(place);
      for (int k = 0; k < kVectors; ++k) a_[k] = function(a_[k], hn::LoadU(D(), at + k * kLanes));
    }
  }

  // A float64 chain calls these functions instead, since they are long.
  template <Primitive P>
  HWY_INLINE void Transcendental() {
    if constexpr (sizeof(T) == 4) {
#pragma GCC unroll 8
      for (V& a : a_) a = P == Primitive::kExp ? FullRangeExp(D(), a) : FullRangeTanh(D(), a);
    }
  }

  // The running value passes through memory, so no register has to outlive the call.
  HWY_INLINE void Call(const ChainInstruction* instruction) {
    const auto* exponent = instruction->place.index == ChainInstruction::kNowhere
                               ? nullptr
                               : reinterpret_cast<const T*>(places_[instruction->place.index]);
    if (exponent != nullptr && *exponent == 2) {
      for (V& a : a_) a = hn::Mul(a, a);
      return;
    }
    alignas(kCacheLine) T held[kLength];
    StoreAs<false>(D(), a_, held);
    instruction->function(held, exponent, kLength, held);
    for (int k = 0; k < kVectors; ++k) a_[k] = hn::Load(D(), held + k * kLanes);
  }

  template <typename U>
  HWY_INLINE void Store(const ChainInstruction* instruction) {
    const bool stream = stream_ && instruction->extra != 0;
    if constexpr (kShort && kHasMaskedStore && std::is_same_v<U, T>) {
      T* at = At<T>(instruction);
      for (int k = 0; k < kVectors; ++k)
        hn::BlendedStore(a_[k], FirstLanes(D(), count_ - k * kLanes), D(), at + k * kLanes);
    } else if constexpr (kShort) {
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
    Combine(instruction->place, [](V a, V x) HWY_ATTR {
      return kReversed ? Evaluate<P>(D(), x, a) : Evaluate<P>(D(), a, x);
    });
  }

  template <bool kZeroUnless>
  HWY_INLINE void Mask(const ChainInstruction* instruction) {
    Combine(instruction->place,
            [](V a, V x) HWY_ATTR { return kZeroUnless ? hn::And(a, x) : hn::AndNot(a, x); });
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
    const FullTag<double> wide;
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
    const FullTag<double> wide;
    const FmaAdder<FullTag<double>> add;
    double* sums = At<double>(instruction);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i, sums += kWideLanes)
      hn::StoreU(add(hn::LoadU(wide, sums), Widened(i / kParts, i % kParts)), wide, sums);
  }

  HWY_INLINE void AddToRow(const ChainInstruction* instruction) {
    const FullTag<double> wide;
    const FmaAdder<FullTag<double>> add;
    double* so_far = At<double>(instruction + 1);
    Wide sums[2] = {hn::Load(wide, so_far), hn::Load(wide, so_far + kWideLanes)};
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kParts; ++i)
      sums[i % 2] = add(sums[i % 2], Widened(i / kParts, i % kParts));
    StoreAs<false>(wide, sums, so_far);
  }

  std::byte* const* const places_;
  const int64_t position_, period_position_, count_;
  const bool stream_;
  V a_[kVectors];
};

// This is out of line, since its calls would force the running value out of registers in whole
// groups too.
template <typename T>
HWY_NOINLINE void RunShortGroup(const Chain& chain, std::byte* const* places, int64_t position,
                                int64_t period_position, int64_t end, bool stream) {
  VectorGroup<T, true>(places, position, period_position, end - position, stream).Interpret(chain);
}

template <typename T>
void RunChain(const Chain& chain, std::byte* const* places, int64_t position, int64_t end,
              bool stream) {
  constexpr int64_t kLength = VectorGroup<T, false>::kLength;
  constexpr size_t kPartialSums = 2 * hn::MaxLanes(FullTag<double>());
  const auto sums = [&](int instruction) {
    return reinterpret_cast<double*>(places[chain.instructions[instruction].place.index]);
  };
  for (int i : chain.row_sums) std::fill_n(sums(i + 1), kPartialSums, 0);
  int64_t period_position = 0;
  for (; position + kLength <= end; position += kLength) {
    VectorGroup<T, false>(places, position, period_position, kLength, stream).Interpret(chain);
    period_position = period_position + kLength == chain.period ? 0 : period_position + kLength;
  }
  if (position < end) RunShortGroup<T>(chain, places, position, period_position, end, stream);
  for (int i : chain.row_sums) {
    double* const partial = sums(i + 1);
    for (size_t half = kPartialSums / 2; half > 0; half /= 2) {
      for (size_t k = 0; k < half; ++k) partial[k] += partial[k + half];
    }
    *sums(i) += partial[0];
  }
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
