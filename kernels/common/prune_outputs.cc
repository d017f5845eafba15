#include "kernels/common/prune_outputs.h"

#include <utility>

namespace fanfold::kernels {

FusedKernel PruneOutputs(const FusedKernel& kernel, std::vector<FusedKernel::Output> outputs) {
  std::vector<bool> needed(kernel.code.size());
  for (const FusedKernel::Output& output : outputs) needed[output.value] = true;
  for (size_t value = needed.size(); value-- > 0;) {
    for (int operand : kernel.code[value].operands)
      needed[operand] = needed[operand] || needed[value];
  }
  FusedKernel part{kernel.extents, {}, {}, std::move(outputs)};
  std::vector<int> renumbered(needed.size());
  for (size_t value = 0; value < needed.size(); ++value) {
    if (!needed[value]) continue;
    renumbered[value] = static_cast<int>(part.code.size());
    Instruction& instruction = part.code.emplace_back(kernel.code[value]);
    for (int& operand : instruction.operands) operand = renumbered[operand];
    if (instruction.op == Primitive::kLoad || instruction.op == Primitive::kIota) {
      part.inputs.push_back(kernel.inputs[std::exchange(instruction.input, part.inputs.size())]);
    }
  }
  for (FusedKernel::Output& output : part.outputs) output.value = renumbered[output.value];
  return part;
}

}  // namespace fanfold::kernels
