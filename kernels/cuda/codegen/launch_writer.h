// Builds a launch: a struct in its source, and the matching words of its parameter, side by side.

#ifndef FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_
#define FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/codegen/lower.h"

namespace fanfold::kernels::cuda {

// A plan on its way to launches.
struct Lowering {
  // A slot numbered after the plan's own. It lasts until the next of the plan's kernels.
  int AddScratch(int64_t bytes);

  const Plan& plan;
  const LowerOptions& options;
  LoweredPlan lowered;
  std::vector<int64_t> scratch_bounds = {0};
};

// The code of a plan's first fault; see Faults in device/common.h.
inline constexpr uint32_t kFirstFaultCode = UINT32_MAX;

// As a kernel spells it.
std::string_view TypeName(DType dtype);

// The farthest offset that `strides` reach.
int64_t MaxOffset(const Shape& extents, const Shape& strides);

class LaunchWriter {
 public:
  // `header` is a file in device/. The kernel's Index has 32 bits if `largest_index` allows: no
  // count, offset or flat index in it may be larger.
  LaunchWriter(Lowering& lowering, std::string_view header, int64_t largest_index);

  // Each of these adds a field, which takes its value from the parameter.
  void Field(std::string_view type, std::string_view name, std::initializer_list<int64_t> words);
  void Index(std::string_view name, int64_t value) { Field("Index", name, {value}); }
  void Axis(std::string_view name, int64_t size);
  void Pointer(std::string_view element, std::string_view name, int slot);

  // Adds a line after the fields.
  template <typename... Pieces>
  void Line(const Pieces&... pieces) {
    members_ += base::Cat("  ", pieces..., "\n");
  }

  // The `place` for Faults::Checked and CheckedIndex.
  int AddFault(const Instruction& instruction);

  // Appends the launch to the plan, with a block for each task as far as the grid allows.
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
void AppendLaunches(const ScatterKernel& kernel, Lowering& lowering);

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CODEGEN_LAUNCH_WRITER_H_
