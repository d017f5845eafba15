#include "kernels/common/heap_bytes.h"

namespace fanfold::kernels {

int64_t HeapBytes(const Argument& argument) {
  if (const auto* setting = std::get_if<Argument::Setting>(&argument.source))
    return HeapBytes(setting->requirement);
  const auto* constants = std::get_if<Shape>(&argument.source);
  return constants != nullptr ? HeapBytes(*constants) : 0;
}

int64_t HeapBytes(const MatmulKernel& kernel) {
  return HeapBytes(kernel.batch) + HeapBytes(kernel.a) + HeapBytes(kernel.b);
}

int64_t HeapBytes(const Kernel& kernel) {
  int64_t bytes = HeapBytes(kernel.origins);
  if (const auto* matmul = std::get_if<MatmulKernel>(&kernel.work)) bytes += HeapBytes(*matmul);
  if (const auto* fused = std::get_if<FusedKernel>(&kernel.work)) {
    bytes += HeapBytes(fused->extents) + HeapBytes(fused->inputs) + HeapBytes(fused->code) +
             HeapBytes(fused->outputs);
    for (const Access& input : fused->inputs) bytes += HeapBytes(input);
    for (const Instruction& instruction : fused->code) bytes += HeapBytes(instruction.operands);
    for (const FusedKernel::Output& output : fused->outputs) bytes += HeapBytes(output.access);
  }
  return bytes;
}

}  // namespace fanfold::kernels
