#include "kernels/cpu/tiling/rewrite.h"

#include <algorithm>
#include <functional>

#include "kernels/common/prune_outputs.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/tiling/grid.h"

namespace fanfold::kernels::cpu {
namespace {

constexpr int64_t kMaxSlices = 8;
constexpr int64_t kMinSliceLength = 256;

}  // namespace

void DropCastBeforeSum(FusedKernel& kernel) {
  const auto adds_cast = [](const FusedKernel::Output& output) {
    if (!output.reduces()) return output.value == 0;
    return output.value == 1 &&
           (output.store_op == Primitive::kSum || output.store_op == Primitive::kMean);
  };
  if (kernel.code.size() != 2 || !IsHalf(kernel.code[0].dtype) ||
      kernel.code[1].op != Primitive::kCast || !IsFloat(kernel.code[1].dtype) ||
      IsHalf(kernel.code[1].dtype) || !std::ranges::all_of(kernel.outputs, adds_cast)) {
    return;
  }
  kernel.code.pop_back();
  for (FusedKernel::Output& output : kernel.outputs) output.value = 0;
}

void SumSlicesAsAddN(FusedKernel& kernel) {
  const FusedKernel::Output& sum = kernel.outputs[0];
  const DType dtype = sum.access.dtype;
  const int64_t slices = ElementCount(kernel.extents) / OutputSize(kernel, sum);
  if (!IsPureReduction(kernel) || kernel.outputs.size() > 1 || sum.store_op != Primitive::kSum ||
      !IsFloat(dtype) || IsHalf(dtype) || dtype != kernel.code[0].dtype || slices > kMaxSlices ||
      sum.access.strides.back() == 0 || kernel.extents.back() < kMinSliceLength) {
    return;
  }
  const Access& whole = kernel.inputs[kernel.code[0].input];
  FusedKernel added{.outputs = {{{sum.access.slot, dtype}, static_cast<int>(slices)}}};
  Access slice{whole.slot, dtype};
  Shape reduced = kernel.extents;
  for (size_t axis = 0; axis < reduced.size(); ++axis) {
    if (sum.access.strides[axis] == 0) continue;
    added.extents.push_back(std::exchange(reduced[axis], 1));
    added.outputs[0].access.strides.push_back(sum.access.strides[axis]);
    slice.strides.push_back(whole.strides[axis]);
  }
  Instruction total{Primitive::kAddN, dtype};
  for (int i = 0; i < slices; ++i) {
    slice.offset = whole.offset + OffsetOf(i, reduced, whole.strides);
    added.inputs.push_back(slice);
    added.code.push_back({Primitive::kLoad, dtype, {}, i});
    total.operands.push_back(i);
  }
  added.code.push_back(std::move(total));
  kernel = std::move(added);
}

std::optional<Executable::Copy> StoreLoadedValue(FusedKernel& kernel) {
  std::vector<FusedKernel::Output> outputs = kernel.outputs;
  const auto stores = std::not_fn(&FusedKernel::Output::reduces);
  if (std::ranges::count_if(outputs, stores) != 1) return std::nullopt;
  FusedKernel::Output& store = *std::ranges::find_if(outputs, stores);
  const Instruction& cast = kernel.code[store.value];
  if (cast.op != Primitive::kCast) return std::nullopt;
  const Instruction& load = kernel.code[cast.operands[0]];
  if (load.op != Primitive::kLoad || load.dtype != cast.dtype ||
      kernel.inputs[load.input].strides != store.access.strides ||
      kernel.inputs[load.input].offset != 0 || store.access.offset != 0) {
    return std::nullopt;
  }
  const Executable::Copy copy{kernel.inputs[load.input].slot, store.access.slot};
  store.value = cast.operands[0];
  kernel = PruneOutputs(kernel, std::move(outputs));
  return copy;
}

bool IsPureReduction(const FusedKernel& kernel) {
  return kernel.code.size() == 1 && kernel.code[0].op == Primitive::kLoad &&
         kernel.inputs[kernel.code[0].input].strides == DenseStrides(kernel.extents) &&
         std::ranges::any_of(kernel.outputs, &FusedKernel::Output::reduces);
}

}  // namespace fanfold::kernels::cpu
