// Lowers a plan to launches of CUDA source. Nothing here depends on a card, or needs the toolkit.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_LOWER_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_LOWER_H_

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/common/compile_meter.h"
#include "kernels/common/fault.h"
#include "kernels/core/plan.h"

namespace fanfold::kernels::cuda {

// Every source defines this function, which takes one parameter. It is launched in one dimension,
// in blocks of this size, with no dynamic shared memory.
inline constexpr char kEntryPoint[] = "fanfold_kernel";
inline constexpr int kBlockThreads = 256;

// Where a run's kernels leave its first fault. It starts as zeros; see Faults in device/common.h.
struct FaultRecord {
  uint32_t code = 0;

  // From the top bit down, each word has 7 bits for the check and 41 for the position, both
  // inverted, and then 16 bits of the index. No card has room for 2^41 indices.
  std::array<uint64_t, 4> bad_index{};
};

// The device addresses of one run.
struct RunAddresses {
  std::span<const uint64_t> slots;  // Each aligned to its element; 16 bytes is faster.
  uint64_t scratch = 0;             // Aligned to 16 bytes, and uninitialized.
  uint64_t fault = 0;               // A FaultRecord. Unused if nothing can fail.
};

struct KernelLaunch {
  // A word of the parameter to which one of the run's addresses is added.
  struct Relocation {
    static constexpr int kScratch = -1, kFault = -2;

    int word = 0;
    int base = 0;  // A slot, or one of the above.
  };

  // Returns the kernel's parameter for one run.
  std::vector<uint64_t> Parameter(const RunAddresses& addresses) const;

  // Whether the launch would only copy a tensor onto itself, as before an update in place.
  bool IsNeedless(const RunAddresses& addresses) const {
    return copy && addresses.slots[copy->first] == addresses.slots[copy->second];
  }

  // The source holds no size, stride or constant, so many launches share one compilation.
  std::string source;
  uint32_t blocks = 0;
  std::vector<uint64_t> words;
  std::vector<Relocation> relocations;
  std::optional<std::pair<int, int>> copy;  // The two slots, if the launch is a plain copy.
};

struct LoweredPlan {
  // Returns the status of a run of `plan`, given its fault record after the last step.
  absl::Status StatusOf(const Plan& plan, const FaultRecord& record) const;

  // The steps run in order. After a fault, later launches write nothing, so a failed run leaves the
  // inputs in Slot::may_overwrite as they were.
  std::vector<std::variant<KernelLaunch, MatmulKernel>> steps;
  int64_t scratch_bytes = 0;
  std::vector<Fault> faults;  // Empty if nothing can fail.
};

struct LowerOptions {
  // Returns true for the products that stay a MatmulKernel, for a library to run. The others get a
  // plain tiled kernel, which takes any dtype and strides.
  std::function<bool(const MatmulKernel&)> leave_matmul;

  // Tests lower these, so that small tensors take the paths of large ones.
  int64_t max_blocks = 1 << 22;
  int64_t max_narrow_index = INT32_MAX;
  int64_t min_packed_elements = 1 << 13;
};

// The result's heap stays counted in `meter`.
absl::StatusOr<LoweredPlan> Lower(const Plan& plan, const LowerOptions& options,
                                  CompileMeter& meter);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LOWER_H_
