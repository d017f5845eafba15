// From a plan to launches of CUDA source. Nothing here depends on a card, or needs the toolkit.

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

  // From the top, each word has 7 bits for the check and 41 for the position, both inverted, and 16
  // bits of the index. No card holds 2^41 indices.
  std::array<uint64_t, 4> bad_index{};
};

// The device addresses of one run.
struct RunAddresses {
  std::span<const uint64_t> slots;  // Each aligned to its element; 16 bytes is faster.
  uint64_t scratch = 0;             // Aligned to 16 bytes. It may hold anything.
  uint64_t fault = 0;               // A FaultRecord. Unused if nothing can fail.
};

struct KernelLaunch {
  // A word of the parameter to which one of the run's addresses is added.
  struct Relocation {
    static constexpr int kScratch = -1, kFault = -2;

    int word = 0;
    int base = 0;  // A slot, or one of the above.
  };

  // The bytes of the kernel's parameter.
  std::vector<uint64_t> Parameter(const RunAddresses& addresses) const;

  // It holds no size, stride or constant, so many launches share one.
  std::string source;
  uint32_t blocks = 0;
  std::vector<uint64_t> words;
  std::vector<Relocation> relocations;
};

struct LoweredPlan {
  // How a run of `plan` ended, given its record after the last step.
  absl::Status StatusOf(const Plan& plan, const FaultRecord& record) const;

  // To be run in order. After a fault, later launches write nothing, so a run that fails leaves
  // the inputs in Slot::may_overwrite as they were.
  std::vector<std::variant<KernelLaunch, MatmulKernel>> steps;
  int64_t scratch_bytes = 0;
  std::vector<Fault> faults;  // Empty if nothing can fail.
};

struct LowerOptions {
  // The products that stay a MatmulKernel, for a library. The rest, of any dtype and strides, get a
  // plain tiled kernel.
  std::function<bool(const MatmulKernel&)> leave_matmul;

  // Tests lower these, so that small tensors take the paths of large ones.
  int64_t max_blocks = 1 << 22;
  int64_t max_narrow_index = INT32_MAX;
  int64_t min_packed_elements = 1 << 13;
};

// The meter goes on counting the result.
absl::StatusOr<LoweredPlan> Lower(const Plan& plan, const LowerOptions& options,
                                  CompileMeter& meter);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LOWER_H_
