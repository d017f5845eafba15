// Cuts a fused kernel into passes, each of which is one launch. If a pass leaves 64-bit partial
// sums, a further fused kernel adds them up.

#include <algorithm>

#include "kernels/common/prune_outputs.h"
#include "kernels/core/scalar.h"
#include "kernels/cuda/codegen/pass_printer.h"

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

}  // namespace

void AppendLaunches(const FusedKernel& kernel, Lowering& lowering) {
  MeanCounts counts;
  for (const FusedKernel::Output& output : kernel.outputs) {
    if (output.store_op != Primitive::kMean) continue;
    counts[output.access.slot] =
        ElementCount(kernel.extents) / (MaxOffset(kernel.extents, output.access.strides) + 1);
  }
  AppendPasses(kernel, counts, lowering);
}

}  // namespace fanfold::kernels::cuda
