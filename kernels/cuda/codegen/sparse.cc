// The launches of gather and scatter; see device/sparse.h.

#include <algorithm>
#include <numeric>

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {
namespace {

constexpr int64_t kSortedUpdateBytes = 16;

// Returns the slot of the sorted list.
int SortUpdates(const ScatterKernel& kernel, Lowering& lowering) {
  const int64_t blocks = CeilDiv(kernel.count, kBlockThreads);
  int sorted = lowering.AddScratch(kernel.count * kSortedUpdateBytes);
  LaunchWriter sort(lowering, "sparse.h", kernel.count);
  sort.Index("count", kernel.count);
  sort.Pointer("const int64_t", "indices", kernel.indices);
  sort.Pointer("Update", "sorted", sorted);
  sort.Finish("SortRuns", blocks);
  if (blocks <= 1) return sorted;

  int spare = lowering.AddScratch(kernel.count * kSortedUpdateBytes);
  for (int64_t length = kBlockThreads; length < kernel.count; length *= 2) {
    LaunchWriter merge(lowering, "sparse.h", kernel.count);
    merge.Index("count", kernel.count);
    merge.Index("length", length);
    merge.Pointer("const Update", "sorted", sorted);
    merge.Pointer("Update", "merged", spare);
    merge.Finish("MergeRuns", blocks);
    std::swap(sorted, spare);
  }
  return sorted;
}

}  // namespace

void AppendLaunches(const GatherKernel& kernel, Lowering& lowering) {
  const int64_t piece_bytes = std::gcd(kernel.row_bytes, 16);
  const int64_t pieces = kernel.count * (kernel.row_bytes / piece_bytes);
  LaunchWriter writer(lowering, "sparse.h", pieces);
  writer.Line("static constexpr int kBytes = ", piece_bytes, ";");
  writer.Index("pieces", pieces);
  writer.Axis("row", kernel.row_bytes / piece_bytes);
  writer.Pointer("const uint8_t", "table", kernel.table);
  writer.Pointer("const int64_t", "indices", kernel.indices);
  writer.Pointer("uint8_t", "out", kernel.out);
  writer.Finish("Gather", CeilDiv(pieces, kBlockThreads));
}

void AppendLaunches(const ScatterKernel& kernel, Lowering& lowering) {
  const int sorted = SortUpdates(kernel, lowering);
  const int64_t elements = kernel.count * kernel.width;
  LaunchWriter add(lowering, "sparse.h", elements);
  add.Line("using Result = ", TypeName(kernel.out.dtype), ";");
  add.Index("count", kernel.count);
  add.Index("elements", elements);
  add.Axis("width", kernel.width);
  add.Pointer(base::Cat("const ", TypeName(kernel.dtype)), "updates", kernel.updates);
  add.Pointer("const Update", "sorted", sorted);
  add.Pointer(TypeName(kernel.out.dtype), "out", kernel.out);
  add.Finish("AddUpdates", CeilDiv(elements, kBlockThreads));
}

}  // namespace fanfold::kernels::cuda
