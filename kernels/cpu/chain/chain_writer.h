// Turns a stretch of a kernel's code into a chain.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_

#include <functional>
#include <optional>
#include <span>

#include "kernels/core/plan.h"
#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

// The dtype of the chains that can run an instruction, if any can.
std::optional<DType> ChainDType(const FusedKernel& kernel, const Instruction& instruction);

// The link that stores a value of `dtype` from a chain.
ChainInstruction StoreInstruction(DType chain, DType dtype, int place);

// What a chain needs to know of a value, whose place has the same number.
struct ChainedValue {
  bool varies = false;  // Within a tile. If not, its place is a strip.
  int uses = 0;         // By instructions, and by outputs that are not among the endings.
  std::vector<ChainInstruction> output_instructions;  // To run while it is the running value.
};

// The instructions of `segment` run in order, and share a ChainDType. A value that has uses beyond
// them is left in its place. `new_strip` gives a place for a strip of float64.
Chain WriteChain(const FusedKernel& kernel, std::span<const int> segment,
                 std::span<const ChainedValue> values, const std::function<int()>& new_strip);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_CHAIN_WRITER_H_
