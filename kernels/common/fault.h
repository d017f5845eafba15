// A failure that a kernel finds in its operands, and how every device reports it.

#ifndef FANFOLD_KERNELS_COMMON_FAULT_H_
#define FANFOLD_KERNELS_COMMON_FAULT_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels {

struct Fault {
  struct BadIndex {
    int64_t value = 0;
    int64_t position = 0;  // Among the kernel's points, in row-major order.
  };

  std::string_view what;  // The primitive's FailureOf.
  int origin = 0;         // The program's node.
  int index_check = -1;   // For kCheckIndex, an index into Plan::index_checks.

  // Set by the run. It may be missing if a client changed the indices while they were read.
  std::optional<BadIndex> bad_index;
};

// The fault that an instruction would raise.
Fault FaultOf(const Instruction& instruction);

absl::Status FaultStatus(const Plan& plan, const Fault& fault);

inline bool ChecksIndices(const FusedKernel& kernel) {
  return std::ranges::count(kernel.code, Primitive::kCheckIndex, &Instruction::op) > 0;
}

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_COMMON_FAULT_H_
