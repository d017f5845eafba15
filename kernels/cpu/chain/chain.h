// A chain runs a stretch of float arithmetic over a tile as a hand-fused loop would. It takes a few
// vectors at a time through all its links, and keeps the running value in those registers, so that
// reading, computing and writing overlap.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_
#define FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fanfold/dtype.h"

namespace fanfold::kernels::cpu {

// `a` is the running value, and `x` what lies at the link's place. A mask has all bits set or none.
struct ChainInstruction {
  // The groups are told apart by their order.
  enum class Op : uint8_t {
    // a = x, from the chain's own dtype or the one named.
    kLoad,
    kLoadFloat32,
    kLoadFloat16,
    kLoadBFloat16,
    kLoadBool,

    kAddToRow,  // One float64 gains all of a. The next link's x is a strip for two vectors of sums.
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

    // a = op(a, x), or op(x, a) with the kReversed that comes next.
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
    kSelect,      // a = a ? x : the next link's x
    kAddN,        // a = the sum, as Primitive::kAddN, of the x of this link and `extra` more.
  };

  static constexpr uint16_t kNowhere = 0xFFFF;

  struct Place {
    uint16_t index = kNowhere;
    uint8_t scale = 0;   // The bytes from one element to the next; 0 for a strip.
    bool wraps = false;  // It starts again after each of the chain's periods.
  };

  Op op = Op::kLoad;
  uint8_t extra = 0;  // For a store, 1 if it may stream.
  Place place;

  // Choosing an op costs more than most ops, so the commonest two ride along with the others.
  Place load_before;
  Place save_after;  // A strip.
};

struct Chain {
  struct Prefetched {
    ChainInstruction::Place place;
    int64_t distance = 0;  // In bytes.
  };

  // Runs the tile's elements from `begin` to `end`. With `stream`, the stores that may stream do,
  // and each must then begin at a cache line. Loads read up to the end of a strip that starts at
  // `begin` or whole strips after it, and kAddToColumns adds zeros there.
  using Function = void (*)(const Chain& chain, std::byte* const* places, int64_t begin,
                            int64_t end, bool stream);

  Function function = nullptr;
  DType dtype = DType::kFloat32;  // Or float64.
  std::vector<ChainInstruction> instructions;
  bool exact = true;   // If not, it writes only registers, and so may do so in whole strips.
  int64_t period = 0;  // Whole strips, if a place wraps. The chain must then begin at 0.
  std::vector<Prefetched> prefetched;
  std::shared_ptr<void> code;  // Set if the function was assembled for this chain.
  int64_t code_bytes = 0;
};

// Calls `visit` with the first of each pair of kAddToRow links.
template <typename Visit>
void ForEachRowSum(const Chain& chain, Visit visit) {
  for (size_t i = 0; i < chain.instructions.size(); ++i) {
    if (chain.instructions[i].op == ChainInstruction::Op::kAddToRow)
      visit(&chain.instructions[i++]);
  }
}

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_CHAIN_H_
