// The few operations that every op is written in, and that a device must implement.

#ifndef FANFOLD_KERNELS_CORE_PRIMITIVE_H_
#define FANFOLD_KERNELS_CORE_PRIMITIVE_H_

#include <array>
#include <cstdint>
#include <string_view>

#include "fanfold/dtype.h"

namespace fanfold::kernels {

// Arithmetic is never on 16-bit floats, and its operands share one dtype.
enum class Primitive : uint8_t {
  // Leaves.
  kLoad,
  kConstant,
  kIota,  // 0, 1, 2, ... in int64.

  // Elementwise; operands broadcast.
  kCast,  // Also a copy. Never to bool from another dtype.
  kNeg,
  kAbs,
  kFloor,  // This and the functions up to kCos take floats.
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kErf,
  kLog1p,
  kExpm1,
  kSin,
  kCos,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kFloorDiv,
  kFloorMod,
  kPow,
  kMaximum,
  kMinimum,
  kRandom,      // (seed, counter), in int64: 53 bits that depend on those two alone.
  kCheckIndex,  // (index, size): the index, or a failure if it is outside [0, size).
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kSelect,
  kAddN,  // Floats, in order, from +0, in float64; rounded once to the result's dtype.

  // Views.
  kBroadcast,
  kReshape,
  kSlice,
  kTranspose,

  // Reductions, over the axes where the result has size 1. They accumulate in WideDType, and round
  // once to the result's dtype.
  kSum,
  kMean,
  kMax,
  kMin,

  // Opaque primitives, which are never fused: each is a kernel of its own.
  kMatmul,
  kGather,
  kScan,

  // These two are assembled: fused kernels write their first operands straight into the result.
  kConcat,
  kScatterAdd,
};

inline constexpr int kMaxAddends = 16;

constexpr bool IsLeaf(Primitive p) { return p <= Primitive::kIota; }
constexpr bool IsElementwise(Primitive p) { return p >= Primitive::kCast && p <= Primitive::kAddN; }
// The functions of one float that take many instructions.
constexpr bool IsTranscendental(Primitive p) {
  return p >= Primitive::kExp && p <= Primitive::kCos;
}
constexpr bool IsComparison(Primitive p) {
  return p >= Primitive::kLess && p <= Primitive::kNotEqual;
}
constexpr bool IsView(Primitive p) {
  return p >= Primitive::kBroadcast && p <= Primitive::kTranspose;
}
constexpr bool IsReduction(Primitive p) { return p >= Primitive::kSum && p <= Primitive::kMin; }
constexpr bool IsOpaque(Primitive p) { return p >= Primitive::kMatmul; }
constexpr bool IsAssembled(Primitive p) { return p >= Primitive::kConcat; }

// Returns the error message for operands outside a primitive's domain, or nothing if it cannot
// fail.
constexpr std::string_view FailureOf(Primitive p, DType dtype) {
  if (IsFloat(dtype)) return {};
  switch (p) {
    case Primitive::kDiv:
    case Primitive::kFloorDiv:
    case Primitive::kFloorMod:
      return "integer division by zero";
    case Primitive::kPow:
      return "an integer cannot be raised to a negative exponent";
    case Primitive::kCheckIndex:
      return "an index is out of range";
    default:
      return {};
  }
}

constexpr std::string_view PrimitiveName(Primitive p) {
  constexpr std::array<std::string_view, static_cast<size_t>(Primitive::kScatterAdd) + 1> kNames = {
      "load",       "constant",  "iota",      "cast",    "neg",    "abs",         "floor",
      "sqrt",       "exp",       "log",       "tanh",    "erf",    "log1p",       "expm1",
      "sin",        "cos",       "add",       "sub",     "mul",    "div",         "floor_div",
      "floor_mod",  "pow",       "maximum",   "minimum", "random", "check_index", "less",
      "less_equal", "equal",     "not_equal", "select",  "add_n",  "broadcast",   "reshape",
      "slice",      "transpose", "sum",       "mean",    "max",    "min",         "matmul",
      "gather",     "scan",      "concat",    "scatter"};
  return kNames[static_cast<size_t>(p)];
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_PRIMITIVE_H_
