// Turns a segment of a fused kernel's code into a chain.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_

#include <functional>
#include <optional>
#include <span>

#include "kernels/core/plan.h"
#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

// Returns the dtype of the chains that can run an instruction, or nothing if no chain can.
// `last_varies` is whether the last operand varies within a tile, which an exponent must not.
std::optional<DType> ChainDType(const FusedKernel& kernel, const Instruction& instruction,
                                bool last_varies);

// Returns the instruction that stores a chain's running value to `place`, as `dtype`.
ChainInstruction StoreInstruction(DType chain, DType dtype, int place);

// What the writer needs to know about one value of the kernel. A value's place has the same number
// as the value.
struct ChainedValue {
  bool varies = false;  // Whether it varies within a tile. If not, its place is a strip.
  int uses = 0;         // Uses by the kernel's code, and by outputs other than those below.

  // The stores and sums to run while this is the running value.
  std::vector<ChainInstruction> output_instructions;
};

// Writes a chain that computes the values of `segment` in order. They must share a ChainDType. A
// value that is also used outside the segment is stored to its place. `new_strip` returns a new
// place with room for a strip of float64.
Chain WriteChain(const FusedKernel& kernel, std::span<const int> segment,
                 std::span<const ChainedValue> values, const std::function<int()>& new_strip);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_
