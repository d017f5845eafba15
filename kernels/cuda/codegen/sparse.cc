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
  const int starts = lowering.AddScratch(8 * (kernel.rows + 1));
  LaunchWriter find(lowering, "sparse.h", std::max(kernel.rows, kernel.count));
  find.Index("rows", kernel.rows);
  find.Index("count", kernel.count);
  find.Pointer("const Update", "sorted", sorted);
  find.Pointer("int64_t", "starts", starts);
  find.Finish("FindStarts", CeilDiv(kernel.rows + 1, kBlockThreads));

  const int64_t elements = kernel.rows * kernel.width;
  const Shape& strides = kernel.table.strides;
  const std::string element = base::Cat("const ", TypeName(kernel.dtype));
  LaunchWriter add(
      lowering, "sparse.h",
      std::max({elements, kernel.count, MaxOffset({kernel.rows, kernel.width}, strides)}));
  add.Line("using Element = ", TypeName(kernel.dtype), ";");
  add.Line("using Result = ", TypeName(kernel.out_dtype), ";");
  add.Index("elements", elements);
  add.Axis("width", kernel.width);
  add.Index("row_stride", strides[0]);
  add.Index("column_stride", strides[1]);
  add.Pointer(element, "table", kernel.table.slot);
  add.Pointer(element, "updates", kernel.updates);
  add.Pointer("const Update", "sorted", sorted);
  add.Pointer("const int64_t", "starts", starts);
  add.Pointer(TypeName(kernel.out_dtype), "out", kernel.out);
  add.Finish("AddUpdates", CeilDiv(elements, kBlockThreads));
}

}  // namespace fanfold::kernels::cuda
