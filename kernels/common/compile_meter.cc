#include "kernels/common/compile_meter.h"

namespace fanfold::kernels {

absl::Status CompileMeter::Poll() {
  steps_ = 0;
  if (status_.ok() && poll_) status_ = poll_(bytes_ + kUncountedBytes);
  return status_;
}

absl::Status CompileMeter::Hold(const Plan& plan) {
  // The plan already exists, so all of it is counted before the next poll. The walk is quick, since
  // it only adds up sizes.
  int64_t bytes = BlockBytes(plan.live.capacity() / 8) + HeapBytes(plan.folded_inputs) +
                  HeapBytes(plan.zero_tested_inputs);
  const auto add = [&](const auto&... lists) {
    const auto add_list = [&](const auto& list) {
      bytes += HeapBytes(list);
      for (const auto& item : list) bytes += HeapBytes(item);
    };
    (add_list(lists), ...);
  };
  add(plan.slots, plan.arguments, plan.kernels, plan.outputs, plan.updates, plan.labels,
      plan.index_checks);
  return Hold(bytes);
}

}  // namespace fanfold::kernels
