// The unit of parallel work on the CPU.

#ifndef FANFOLD_KERNELS_CPU_PARALLEL_PHASE_H_
#define FANFOLD_KERNELS_CPU_PARALLEL_PHASE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/common/fault.h"
#include "kernels/core/device.h"

namespace fanfold::kernels::cpu {

// The most that one task may cost, in the unit of Executable::cost. It is some tens of
// milliseconds, because only between tasks can a run be stopped or yield to other batches.
inline constexpr int64_t kMaxTaskCost = int64_t{1} << 28;

// A set of tasks that may run in any order, on any threads. Their number and their results depend
// on shapes alone. A kernel becomes one or more phases, and each starts when the one before has
// ended.
//
// If a task would cost more than kMaxTaskCost, the phase has several passes. Every task runs in
// each pass, and continues from where it stopped in the pass before.
class Phase {
 public:
  virtual ~Phase() = default;
  virtual std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const = 0;

  int64_t passes = 1;
  int64_t tasks = 1;

  // The part of Launch::scratch that the phase uses. The contents last through a kernel's phases.
  int64_t scratch_bytes = 0;

  double cost = 0;          // The cost of all passes, in the unit of Executable::cost.
  int64_t owned_bytes = 0;  // The phase's heap, beyond kPhaseBytes.
  std::optional<Executable::Copy> optional_copy;
};

// An upper bound on the size of any Phase object, without its tile program.
inline constexpr int64_t kPhaseBytes = 384;

using Phases = std::vector<std::unique_ptr<const Phase>>;

// Returns memory that belongs to the calling thread, aligned to a cache line and valid until the
// thread's next call. Tasks ask for at most a few megabytes, whatever the tensors' sizes.
std::byte* ThreadWorkspace(int64_t bytes);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_PARALLEL_PHASE_H_
