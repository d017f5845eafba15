// Builds one launch. It writes the parameter's struct in the source, and the matching words of the
// parameter, side by side.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::cuda {

// The state of one plan while it is lowered to launches.
struct Lowering {
  // Returns a scratch slot, numbered after the plan's own. It lasts until the plan's next kernel.
  int AddScratch(int64_t bytes);

  const Plan& plan;
  const LowerOptions& options;
  LoweredPlan lowered;
  std::vector<int64_t> scratch_bounds = {0};
};

// The code of a plan's first fault; see Faults in device/common.h.
inline constexpr uint32_t kFirstFaultCode = UINT32_MAX;

// The name of a dtype's type in CUDA source.
std::string_view TypeName(DType dtype);

// The largest offset that `strides` reach over `extents`.
int64_t MaxOffset(const Shape& extents, const Shape& strides);

class LaunchWriter {
 public:
  // `header` names a file in device/. No count, offset or flat index in the kernel may exceed
  // `largest_index`. If that fits, the kernel's Index type has 32 bits.
  LaunchWriter(Lowering& lowering, std::string_view header, int64_t largest_index);

  // Each of these adds a field, which takes its value from the parameter.
  void Field(std::string_view type, std::string_view name, std::initializer_list<int64_t> words);
  void Index(std::string_view name, int64_t value) { Field("Index", name, {value}); }
  void Axis(std::string_view name, int64_t size);
  void Pointer(std::string_view element, std::string_view name, int slot, int64_t offset_bytes = 0);
  void Pointer(std::string_view element, std::string_view name, const Access& access) {
    Pointer(element, name, access.slot, access.offset * ElementBytes(access.dtype));
  }

  // Adds a line after the fields.
  template <typename... Pieces>
  void Line(const Pieces&... pieces) {
    members_ += base::Cat("  ", pieces..., "\n");
  }

  // Registers the fault that an instruction can raise. Returns the `check` argument for
  // Faults::Checked or Faults::CheckedIndex.
  int AddFault(const Instruction& instruction);

  // Appends the launch to the lowered plan. It has one block for each task, up to the limit on
  // blocks.
  void Finish(std::string_view skeleton, int64_t tasks);

 private:
  Lowering& lowering_;
  const size_t first_fault_;
  KernelLaunch launch_;
  std::string members_;
};

void AppendLaunches(const FusedKernel& kernel, Lowering& lowering);
void AppendLaunches(const MatmulKernel& kernel, Lowering& lowering);
void AppendLaunches(const GatherKernel& kernel, Lowering& lowering);
void AppendLaunches(const ScanKernel& kernel, Lowering& lowering);
void AppendLaunches(const ScatterKernel& kernel, Lowering& lowering);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_
