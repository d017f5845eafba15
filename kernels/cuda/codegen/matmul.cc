// The launch of a matrix product; see device/matmul.h.

#include <algorithm>

#include "kernels/cuda/codegen/launch_writer.h"

namespace fanfold::kernels::cuda {

void AppendLaunches(const MatmulKernel& kernel, Lowering& lowering) {
  if (lowering.options.leave_matmul && lowering.options.leave_matmul(kernel)) {
    lowering.lowered.steps.emplace_back(kernel);
    return;
  }
  constexpr int64_t kSide = 16;
  const int64_t batches = ElementCount(kernel.batch);
  const int64_t row_tiles = CeilDiv(kernel.m, kSide);
  const int64_t column_tiles = CeilDiv(kernel.n, kSide);
  const int64_t tasks = batches * row_tiles * column_tiles;
  const auto max_offset = [&](const Access& operand, int64_t rows, int64_t columns) {
    Shape extents = kernel.batch;
    extents.insert(extents.end(), {rows, columns});
    return MaxOffset(extents, operand.strides);
  };
  LaunchWriter writer(
      lowering, "matmul.h",
      std::max({batches * kernel.m * kernel.n, kernel.k, max_offset(kernel.a, kernel.m, kernel.k),
                max_offset(kernel.b, kernel.k, kernel.n)}));
  const std::string_view type = TypeName(kernel.a.dtype);
  writer.Line("using Result = ", TypeName(kernel.c.dtype), ";");
  writer.Line("static constexpr uint32_t kSide = ", kSide, ";");
  writer.Index("m", kernel.m);
  writer.Index("n", kernel.n);
  writer.Index("k", kernel.k);
  writer.Index("tasks", tasks);
  writer.Axis("row_tiles", row_tiles);
  writer.Axis("column_tiles", column_tiles);
  for (const auto& [name, operand] : {std::pair{"a", &kernel.a}, {"b", &kernel.b}}) {
    writer.Pointer(base::Cat("const ", type), name, *operand);
    writer.Index(base::Cat(name, "_row"), operand->strides.end()[-2]);
    writer.Index(base::Cat(name, "_column"), operand->strides.back());
  }
  writer.Pointer(TypeName(kernel.c.dtype), "c", kernel.c);

  writer.Line("void BatchOffsets([[maybe_unused]] Index batch, Index& a_at, Index& b_at) const {");
  int printed = 0;
  for (size_t axis = kernel.batch.size(); axis-- > 0;) {
    if (kernel.batch[axis] == 1) continue;
    const int i = printed++;
    writer.Axis(base::Cat("axis", i), kernel.batch[axis]);
    writer.Index(base::Cat("a_stride", i), kernel.a.strides[axis]);
    writer.Index(base::Cat("b_stride", i), kernel.b.strides[axis]);
    writer.Line("  const Index i", i, " = axis", i, ".PopCoordinate(batch);");
    writer.Line("  a_at += i", i, " * a_stride", i, ";");
    writer.Line("  b_at += i", i, " * b_stride", i, ";");
  }
  writer.Line("}");
  writer.Finish("Matmul", tasks);
}

}  // namespace fanfold::kernels::cuda
