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

// The most that a task may cost, as Executable::cost: some tens of milliseconds. A run is stopped,
// and gives its turn to others, only between tasks.
inline constexpr int64_t kMaxTaskCost = int64_t{1} << 28;

// Tasks that may run in any order, on any threads. Their number and their results depend on shapes
// alone. A kernel is one phase or several, each starting when the one before has ended.
//
// Where a task would cost more than kMaxTaskCost, the phase has several passes. All its tasks run
// in each pass, and each goes on from where it stopped in the pass before.
class Phase {
 public:
  virtual ~Phase() = default;
  virtual std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const = 0;

  int64_t passes = 1;
  int64_t tasks = 1;
  int64_t scratch_bytes = 0;  // Of Launch::scratch, which lasts from phase to phase of a kernel.
  double cost = 0;            // As Executable::cost.
  int64_t owned_bytes = 0;    // Its heap and generated code, beyond kPhaseBytes.
  std::optional<Executable::Copy> optional_copy;
};

// At least the size of any phase without its tile program.
inline constexpr int64_t kPhaseBytes = 384;

using Phases = std::vector<std::unique_ptr<const Phase>>;

// Memory of the calling thread, aligned to a cache line and valid until its next call. Tasks ask
// for no more than about a megabyte, whatever the tensors' sizes.
std::byte* ThreadWorkspace(int64_t bytes);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_PARALLEL_PHASE_H_
