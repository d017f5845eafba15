// Cuts a fused kernel into passes, each of which is one launch. If a pass leaves 64-bit partial
// sums, a further fused kernel adds them up.

#include <algorithm>

#include "kernels/common/prune_outputs.h"
#include "kernels/core/scalar.h"
#include "kernels/cuda/codegen/pass_printer.h"
#include "kernels/cuda/codegen/row_printer.h"

namespace fanfold::kernels::cuda {
namespace {

using Outputs = std::vector<FusedKernel::Output>;

// Whether writing a partial sum for each warp costs clearly less than reading the inputs again.
bool WorthCrossing(const FusedKernel& kernel) {
  const int64_t inner = kernel.extents.back();
  int64_t read_bytes = 0;
  for (const Access& input : kernel.inputs) {
    if (input.slot == Access::kNoSlot) continue;
    const int64_t elements = MaxOffset(kernel.extents, input.strides) + 1;
    read_bytes = std::max(read_bytes, elements * ElementBytes(input.dtype));
  }
  const int64_t warps = ElementCount(kernel.extents) / inner * CeilDiv(inner, kWarpThreads);
  return inner >= 4 * kWarpThreads && warps <= read_bytes / 32;
}

// Takes the next pass's outputs out of `left`. Stores wait for the last pass, since one may
// overwrite an input.
Pass NextPass(const FusedKernel& kernel, Outputs& left) {
  const auto keeps_inner = [](const FusedKernel::Output& output) {
    return output.reduces() && output.access.strides.back() != 0;
  };
  auto lead = std::ranges::find_if(left, keeps_inner);
  const bool may_cross = lead != left.end() && WorthCrossing(kernel);
  if (lead == left.end()) lead = std::ranges::find_if(left, &FusedKernel::Output::reduces);

  Pass pass;
  if (lead != left.end()) pass.sum_strides = lead->access.strides;
  const auto crosses = [&](const FusedKernel::Output& output) {
    return may_cross && output.reduces() && !keeps_inner(output);
  };
  pass.crossed = std::ranges::any_of(left, crosses);
  const bool last = std::ranges::all_of(left, [&](const FusedKernel::Output& output) {
    return !output.reduces() || pass.Accumulates(output) || crosses(output);
  });
  Outputs taken;
  for (FusedKernel::Output& output : std::exchange(left, {}))
    (last || pass.Accumulates(output) || crosses(output) ? taken : left)
        .push_back(std::move(output));
  pass.kernel = PruneOutputs(kernel, std::move(taken));
  return pass;
}

// Redirects `output` to scratch memory that is dense over the extents of `next_stage`. That kernel
// then reduces the scratch into the output's own slot, under `strides`.
void DeferToNextStage(FusedKernel::Output& output, Shape strides, FusedKernel& next_stage,
                      Lowering& lowering) {
  const DType wide = WideDType(output.access.dtype);
  const int64_t sums = std::min(ElementCount(next_stage.extents), kTooManyBytes / 8);
  const int slot = lowering.AddScratch(8 * sums);
  const int value = static_cast<int>(next_stage.code.size());
  next_stage.inputs.push_back({slot, wide, DenseStrides(next_stage.extents)});
  next_stage.code.push_back({.op = Primitive::kLoad, .dtype = wide, .input = value});
  next_stage.outputs.push_back(
      {{output.access.slot, output.access.dtype, std::move(strides)}, value, output.store_op});
  output.access.slot = slot;
  output.access.dtype = wide;
  if (output.store_op == Primitive::kMean) output.store_op = Primitive::kSum;
}

void AppendPasses(const FusedKernel& kernel, const MeanCounts& counts, Lowering& lowering) {
  for (Outputs left = kernel.outputs; !left.empty();) {
    Pass pass = NextPass(kernel, left);
    const Layout layout = ChooseLayout(pass, lowering.options);
    FusedKernel over_chunks;
    FusedKernel over_warps{layout.packs};
    over_warps.extents.back() /= kWarpThreads;
    for (FusedKernel::Output& output : pass.kernel.outputs) {
      if (!output.reduces()) continue;
      if (!pass.Accumulates(output)) {
        DeferToNextStage(output, output.access.strides, over_warps, lowering);
        output.access.strides = DenseStrides(over_warps.extents);
      } else if (layout.chunks > 1) {
        const int64_t sums = MaxOffset(kernel.extents, pass.sum_strides) + 1;
        over_chunks.extents = sums > 1 ? Shape{layout.chunks, sums} : Shape{layout.chunks};
        DeferToNextStage(output, sums > 1 ? Shape{0, 1} : Shape{0}, over_chunks, lowering);
      }
    }
    PrintPass(pass, layout, counts, lowering);
    AppendPasses(over_chunks, counts, lowering);
    AppendPasses(over_warps, counts, lowering);
  }
}

// A row's threads cannot sum columns. So the row launch also leaves its reductions in the scratch,
// and this returns a kernel that sums the columns from those and the inputs.
FusedKernel AppendRowLaunch(FusedKernel kernel, Lowering& lowering) {
  const auto sums_columns = [](const FusedKernel::Output& output) {
    return output.reduces() && output.access.strides.back() != 0;
  };
  Outputs column_sums;
  std::ranges::copy_if(kernel.outputs, std::back_inserter(column_sums), sums_columns);
  std::erase_if(kernel.outputs, sums_columns);
  FusedKernel columns = kernel;
  const int64_t rows = ElementCount(kernel.extents) / kernel.extents.back();
  for (Instruction& instruction : columns.code) {
    if (!IsReduction(instruction.op) || column_sums.empty()) continue;
    const Access kept{lowering.AddScratch(rows * ElementBytes(instruction.dtype)),
                      instruction.dtype, RowStrides(kernel.extents)};
    kernel.outputs.push_back({kept, instruction.operands[0], instruction.op});
    instruction = {Primitive::kLoad, kept.dtype, {}, static_cast<int>(columns.inputs.size())};
    columns.inputs.push_back(kept);
  }
  PrintRows(PruneOutputs(kernel, kernel.outputs), lowering);
  return PruneOutputs(columns, std::move(column_sums));
}

// Returns the slots of a kernel that only copies one to the same place in the other.
std::optional<std::pair<int, int>> CopiedSlots(const FusedKernel& kernel) {
  if (kernel.code.size() != 2 || kernel.code[0].op != Primitive::kLoad ||
      kernel.code[1].op != Primitive::kCast || kernel.outputs.size() != 1)
    return std::nullopt;
  Access source = kernel.inputs[0];
  const int from = std::exchange(source.slot, kernel.outputs[0].access.slot);
  if (source != kernel.outputs[0].access) return std::nullopt;
  return std::pair(from, source.slot);
}

}  // namespace

void AppendLaunches(const FusedKernel& kernel, Lowering& lowering) {
  if (IsRowKernel(kernel)) return AppendLaunches(AppendRowLaunch(kernel, lowering), lowering);
  MeanCounts counts;
  for (const FusedKernel::Output& output : kernel.outputs) {
    if (output.store_op != Primitive::kMean) continue;
    counts[output.access.slot] =
        ElementCount(kernel.extents) / (MaxOffset(kernel.extents, output.access.strides) + 1);
  }
  AppendPasses(kernel, counts, lowering);
  if (const auto copy = CopiedSlots(kernel))
    std::get<KernelLaunch>(lowering.lowered.steps.back()).copy = copy;
}

}  // namespace fanfold::kernels::cuda
