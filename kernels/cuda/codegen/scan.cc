// The launch of a scan; see device/scan.h.

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {

void AppendLaunches(const ScanKernel& kernel, Lowering& lowering) {
  using enum ScanKernel::Mode;
  const int64_t items = kernel.outer * kernel.chunks() * kernel.inner;
  LaunchWriter writer(lowering, "scan.h", kernel.outer * kernel.length * kernel.inner);
  const auto flag = [&](std::string_view name, bool value) {
    writer.Line("static constexpr bool ", name, " = ", value ? "true;" : "false;");
  };
  writer.Line("using Result = ", TypeName(kernel.out.dtype), ";");
  writer.Line("static constexpr uint32_t kChunk = ", ScanKernel::kChunk, ";");
  flag("kExclusive", kernel.mode == kExclusive);
  flag("kTotals", kernel.mode == kTotals);
  flag("kReverse", kernel.reverse);
  flag("kHasStarts", kernel.starts != Access::kNoSlot);
  writer.Index("items", items);
  writer.Index("length", kernel.length);
  writer.Axis("chunks", kernel.chunks());
  writer.Axis("inner", kernel.inner);
  writer.Pointer(base::Cat("const ", TypeName(kernel.dtype)), "x", kernel.x);
  if (kernel.starts != Access::kNoSlot)
    writer.Pointer(IsFloat(kernel.dtype) ? "const double" : "const int64_t", "starts",
                   kernel.starts);
  writer.Pointer(TypeName(kernel.out.dtype), "out", kernel.out);
  writer.Finish("Scan", CeilDiv(items, kBlockThreads));
}

}  // namespace fanfold::kernels::cuda
