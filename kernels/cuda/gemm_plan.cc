#include "kernels/cuda/gemm_plan.h"

#include <algorithm>

namespace fanfold::kernels::cuda {
namespace {

// Beyond this many calls, their overhead makes one launch of the generated kernel faster.
constexpr int64_t kMaxGemmCalls = 1024;

std::optional<GemmPlan::Matrix> DescribeMatrix(const Access& access, int64_t rows, int64_t columns,
                                               int64_t row_stride, int64_t column_stride) {
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns))
    return GemmPlan::Matrix{access.slot, access.dtype, access.offset, false,
                            rows == 1 ? columns : row_stride};
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows))
    return GemmPlan::Matrix{access.slot, access.dtype, access.offset, true,
                            columns == 1 ? rows : column_stride};
  return std::nullopt;
}

std::optional<GemmPlan::Matrix> DescribeMatrix(const Access& access, int64_t rows,
                                               int64_t columns) {
  return DescribeMatrix(access, rows, columns, access.strides.end()[-2], access.strides.back());
}

struct BatchAxis {
  int64_t size, a, b;
};

std::vector<BatchAxis> MergeBatchAxes(const MatmulKernel& kernel) {
  std::vector<BatchAxis> axes;
  for (size_t i = 0; i < kernel.batch.size(); ++i) {
    const BatchAxis axis{kernel.batch[i], kernel.a.strides[i], kernel.b.strides[i]};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().a == axis.size * axis.a &&
        axes.back().b == axis.size * axis.b) {
      axes.back() = {axes.back().size * axis.size, axis.a, axis.b};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Returns a kernel that copies `from`, read over `extents`, to the dense slot `to`.
FusedKernel DenseCopy(const Shape& extents, const Access& from, int to) {
  FusedKernel copy{
      {}, {{from.slot, from.dtype, {}, from.offset}}, {{Primitive::kLoad, from.dtype}}};
  Shape& strides = copy.inputs[0].strides;
  for (size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] == 1) continue;
    if (!strides.empty() && strides.back() == extents[i] * from.strides[i]) {
      copy.extents.back() *= extents[i];
      strides.back() = from.strides[i];
    } else {
      copy.extents.push_back(extents[i]);
      strides.push_back(from.strides[i]);
    }
  }
  copy.outputs.push_back({{to, from.dtype, DenseStrides(copy.extents)}});
  return copy;
}

}  // namespace

std::optional<GemmPlan> PlanGemm(const MatmulKernel& kernel) {
  const auto a = DescribeMatrix(kernel.a, kernel.m, kernel.k);
  const auto b = DescribeMatrix(kernel.b, kernel.k, kernel.n);
  if (!IsFloat(kernel.a.dtype) || !a || !b) return std::nullopt;
  GemmPlan gemm{kernel.m, kernel.n,
                kernel.k, 1,
                {},       *a,
                *b,       {kernel.c.slot, kernel.c.dtype, kernel.c.offset, false, kernel.n}};
  std::vector<BatchAxis> axes = MergeBatchAxes(kernel);

  // [B,M,K] times one shared [K,N] is [B*M,K] times [K,N].
  if (!axes.empty() && axes.back().b == 0 &&
      (gemm.m == 1 || axes.back().a == gemm.m * kernel.a.strides.end()[-2])) {
    const int64_t rows = gemm.m * axes.back().size;
    if (auto tall = DescribeMatrix(kernel.a, rows, gemm.k, axes.back().a / gemm.m,
                                   kernel.a.strides.back())) {
      gemm.m = rows;
      gemm.a = *std::move(tall);
      axes.pop_back();
    }
  }

  const size_t longest = std::ranges::max_element(axes, {}, &BatchAxis::size) - axes.begin();
  int64_t c_stride = gemm.m * gemm.n;
  for (size_t i = axes.size(); i-- > 0; c_stride *= axes[i].size) {
    if (i == longest) {
      gemm.count = axes[i].size;
      std::tie(gemm.a.stride, gemm.b.stride, gemm.c.stride) =
          std::tie(axes[i].a, axes[i].b, c_stride);
      continue;
    }
    gemm.calls.push_back(axes[i].size);
    gemm.a.call_strides.push_back(axes[i].a);
    gemm.b.call_strides.push_back(axes[i].b);
    gemm.c.call_strides.push_back(c_stride);
  }
  if (ElementCount(gemm.calls) > kMaxGemmCalls) return std::nullopt;
  return gemm;
}

void MakeOperandsContiguous(Plan& plan) {
  // A copy is needed only until its product ends, so every product's copies start at the same
  // offset.
  const int64_t start = plan.workspace_bytes;
  std::vector<Kernel> kernels;
  for (Kernel& kernel : plan.kernels) {
    auto* matmul = std::get_if<MatmulKernel>(&kernel.work);
    int64_t end = start;
    const auto copy_if_needed = [&](Access& operand, int64_t rows, int64_t columns) {
      if (DescribeMatrix(operand, rows, columns)) return;
      Shape extents = matmul->batch;
      for (size_t i = 0; i < extents.size(); ++i) {
        if (operand.strides[i] == 0) extents[i] = 1;
      }
      extents.insert(extents.end(), {rows, columns});
      const auto slot = static_cast<int>(plan.slots.size());
      plan.slots.push_back({Slot::Kind::kWorkspace, operand.dtype, extents, RoundUp(end, 256)});
      end = AddBytes(plan.slots[slot].position, plan.slots[slot].bytes());
      kernels.push_back({DenseCopy(extents, operand, slot), kernel.origins});
      operand = {slot, operand.dtype, DenseStrides(extents)};
      for (size_t i = 0; i < matmul->batch.size(); ++i) {
        if (extents[i] == 1) operand.strides[i] = 0;
      }
    };
    if (matmul != nullptr && IsFloat(matmul->a.dtype)) {
      copy_if_needed(matmul->a, matmul->m, matmul->k);
      copy_if_needed(matmul->b, matmul->k, matmul->n);
    }
    plan.workspace_bytes = std::max(plan.workspace_bytes, end);
    kernels.push_back(std::move(kernel));
  }
  plan.kernels = std::move(kernels);
}

}  // namespace fanfold::kernels::cuda
