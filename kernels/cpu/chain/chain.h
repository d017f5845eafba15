// A chain is a small program of float arithmetic that runs over a tile as a hand-fused loop would.
// It takes a few vectors at a time through all its instructions, and keeps their intermediate
// result, the running value, in registers. Reading, computing and writing then overlap.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_
#define FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fanfold/dtype.h"
#include "kernels/cpu/simd/functions.h"

namespace fanfold::kernels::cpu {

// One operation on the running value. Below, `a` is the running value, and `x` is the data at the
// instruction's place. A mask has all its bits set, or none.
struct ChainInstruction {
  // The order matters: code tells the groups of ops apart by comparing them.
  enum class Op : uint8_t {
    // a = x, converted from the dtype that the op names, if it names one.
    kLoad,
    kLoadFloat32,
    kLoadFloat16,
    kLoadBFloat16,
    kLoadBool,

    // x += the sum of a, where x is one float64. These come in pairs: the second one's place is a
    // strip that holds two vectors of partial sums.
    kAddToRow,

    kAddToColumns,  // x += a, in float64.

    // x = a, for the tile's elements and no further.
    kStore,
    kStoreFloat32,
    kStoreFloat16,
    kStoreBFloat16,
    kStoreBool,

    kNeg,
    kAbs,
    kSqrt,
    kTwice,
    kSquare,
    kPlusZero,  // Turns -0 into +0, as a sum that starts from +0 does.
    kExp,
    kTanh,
    kCall,  // a = function(a, x), where x is an exponent if there is a place.

    // a = op(a, x). Each kReversed op follows its plain one, and computes op(x, a).
    kAdd,
    kMul,
    kSub,
    kSubReversed,
    kDiv,
    kDivReversed,
    kMaximum,
    kMaximumReversed,
    kMinimum,
    kMinimumReversed,
    kLess,
    kLessReversed,
    kLessEqual,
    kLessEqualReversed,
    kEqual,
    kNotEqual,

    kZeroUnless,  // a = a ? x : 0
    kZeroWhere,   // a = a ? 0 : x
    kSelect,      // a = a ? x : the next instruction's x
    kAddN,        // a = the Primitive::kAddN of this instruction's x and those of the next `extra`.
  };

  static constexpr uint16_t kNowhere = 0xFFFF;

  // Where an operand lies: an index into the tile's table of pointers, and how to advance from
  // there.
  struct Place {
    uint16_t index = kNowhere;
    uint8_t scale = 0;       // The bytes from one element to the next; 0 for a strip.
    bool wraps = false;      // Whether the place repeats after each of the chain's periods.
    bool broadcast = false;  // Whether the chain reads only one element there, for all lanes.
  };

  Op op = Op::kLoad;
  uint8_t extra = 0;  // For a store, 1 if it may stream.
  Place place;

  // Dispatching an op costs more than most ops do, so a plain load and a save to a strip can be
  // attached to any other instruction.
  Place load_before;
  Place save_after;  // This place is always a strip.

  MathFunction function = nullptr;
};

struct Chain {
  struct Prefetched {
    ChainInstruction::Place place;
    int64_t distance = 0;  // In bytes.
  };

  // Runs the chain on the tile's elements from `begin` to `end`. If `stream` is set, the stores
  // that may stream do so, and each must then begin at a cache line. Counting strips from `begin`,
  // loads read to the end of the last strip, and kAddToColumns adds zeros past `end`.
  using Function = void (*)(const Chain& chain, std::byte* const* places, int64_t begin,
                            int64_t end, bool stream);

  Function function = nullptr;
  DType dtype = DType::kFloat32;  // float32 or float64.
  std::vector<ChainInstruction> instructions;
  std::vector<int> row_sums;  // The position of the first of each pair of kAddToRow instructions.

  // Whether the chain must stop exactly at the tile's end. Otherwise it writes only to the
  // workspace, and may run in whole strips.
  bool exact = true;

  // If any place wraps, the elements after which it does, which are a whole number of strips. The
  // chain must then begin at 0.
  int64_t period = 0;

  std::vector<Prefetched> prefetched;

  std::shared_ptr<void> code;  // Owns the machine code, if `function` was assembled.
  int64_t code_bytes = 0;
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_
