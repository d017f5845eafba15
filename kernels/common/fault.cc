#include "kernels/common/fault.h"

#include "base/status.h"
#include "kernels/core/node_status.h"

namespace fanfold::kernels {

Fault FaultOf(const Instruction& instruction) {
  return {FailureOf(instruction.op, instruction.dtype), instruction.origin,
          instruction.op == Primitive::kCheckIndex ? static_cast<int>(instruction.bits) : -1};
}

absl::Status FaultStatus(const Plan& plan, const Fault& fault) {
  const auto invalid = [&](const auto&... details) {
    return AtNode(base::Invalid(fault.what, details...), fault.origin, plan.labels[fault.origin]);
  };
  if (!fault.bad_index) return invalid();
  const auto& [shape, sizes] = plan.index_checks[fault.index_check];
  const auto [value, position] = *fault.bad_index;
  Shape coordinates = DenseStrides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis)
    coordinates[axis] = position / coordinates[axis] % shape[axis];
  return invalid(": ", value, " at position ", FormatShape(coordinates), ", for an axis of size ",
                 sizes[position % std::ssize(sizes)]);
}

}  // namespace fanfold::kernels
