#include "kernels/cpu/tiling/fused_phases.h"

#include <algorithm>

#include "kernels/common/heap_bytes.h"
#include "kernels/common/prune_outputs.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/tiling/box_runner.h"
#include "kernels/cpu/tiling/lower.h"

namespace fanfold::kernels::cpu {
namespace {

// The cost of one partial sum, which may come from another core's cache.
constexpr double kCombineCost = 16;

// If there are many splits, they are first combined in groups of this many neighbours, by the
// thread that wrote them.
constexpr int64_t kCombineGroup = 16;

class BoxPhase final : public Phase {
 public:
  explicit BoxPhase(std::vector<TileProgram> stages) : stages_(std::move(stages)) {
    const TileProgram& last = stages_.back();
    passes = last.grid.passes();
    tasks = last.grid.tasks();
    scratch_bytes = last.scratch_bytes;
    owned_bytes = HeapBytes(stages_);
    for (const TileProgram& stage : stages_) {
      owned_bytes += OwnedBytes(stage);
      cost += stage.cost_per_element * static_cast<double>(ElementCount(stage.extents));
    }
    optional_copy = last.optional_copy;
    if (optional_copy && last.reductions.empty()) optional_copy->cost = cost;
  }

  std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const override {
    return RunBoxes(stages_, pass, task, launch);
  }

 private:
  const std::vector<TileProgram> stages_;
};

// Combines the splits of one reduction pairwise, a block of elements in each task. It reads every
// `stride`th split, in groups of `group`. The phase that has a single group is the last, and writes
// the result.
class CombinePhase final : public Phase {
 public:
  static constexpr int64_t kBlock = 512;

  CombinePhase(const TileProgram::Reduction& reduction, int slot, int64_t stride, int64_t group)
      : slot_(slot),
        size_(reduction.size),
        pitch_(reduction.pitch * stride),
        splits_(CeilDiv(reduction.splits, stride)),
        group_(group),
        offset_(reduction.scratch_offset),
        element_bytes_(ElementBytes(reduction.dtype)),
        divisor_(reduction.divisor),
        reduce_(ChooseReduce(reduction.op, WideDType(reduction.dtype))),
        round_(ChooseRound(reduction.dtype)) {
    tasks = CeilDiv(size_, kBlock) * CeilDiv(splits_, group_);
    cost = kCombineCost * static_cast<double>(size_ * splits_);
  }

  std::optional<Fault> Run(int64_t /*pass*/, int64_t task, const Launch& launch) const override {
    const int64_t first = task % CeilDiv(size_, kBlock) * kBlock;
    const int64_t split = task / CeilDiv(size_, kBlock) * group_;
    const int64_t count = std::min(kBlock, size_ - first);
    std::byte* sums = launch.scratch + offset_ + (split * pitch_ + first) * 8;
    Combine(sums, std::min(group_, splits_ - split), count);
    if (splits_ <= group_)
      round_(sums, count, divisor_, launch.slots[slot_] + first * element_bytes_);
    return std::nullopt;
  }

 private:
  // Leaves the result in the first split.
  void Combine(std::byte* sums, int64_t splits, int64_t count) const {
    if (splits == 1) return;
    std::byte* second = sums + splits / 2 * pitch_ * 8;
    Combine(sums, splits / 2, count);
    Combine(second, splits - splits / 2, count);
    reduce_(second, count, ElementwiseLayout(), {}, sums);
  }

  const int slot_;
  const int64_t size_, pitch_, splits_, group_, offset_, element_bytes_;
  const double divisor_;
  const ReduceFunction reduce_;
  const RoundFunction round_;
};

void AppendCombines(const TileProgram& program, Phases& combines) {
  for (const TileProgram::Reduction& reduction : program.reductions) {
    if (!reduction.partial) continue;
    const int slot = program.accesses[reduction.operand].slot;
    const bool many =
        reduction.splits > kCombineGroup &&
        kCombineCost * static_cast<double>(reduction.size * reduction.splits) > kInlineCost;
    // The last phase has only one task for each block, and each partial sum that it reads is a
    // cache miss. So earlier phases are added until those tasks are short enough.
    const auto too_long = [&](int64_t stride) {
      return kCombineCost * std::clamp<int64_t>(reduction.size, 8, CombinePhase::kBlock) *
                 CeilDiv(reduction.splits, stride) >
             kMaxTaskCost;
    };
    int64_t stride = 1;
    for (; stride == 1 ? many : too_long(stride); stride *= kCombineGroup)
      combines.push_back(std::make_unique<CombinePhase>(reduction, slot, stride, kCombineGroup));
    combines.push_back(std::make_unique<CombinePhase>(reduction, slot, stride, reduction.splits));
  }
}

}  // namespace

void AppendPhases(const FusedKernel& kernel, Phases& phases) {
  std::vector<TileProgram> stages = LowerToTiles(kernel);
  if (const TileProgram& program = stages[0];
      !program.grid.economical && !program.reductions.empty()) {
    // The reductions along one set of axes become a kernel of their own, which runs first. Stores
    // go last, since one may overwrite an input.
    const Shape& strides = program.accesses[program.reductions[0].operand].strides;
    std::vector<FusedKernel::Output> first;
    std::vector<FusedKernel::Output> rest;
    for (const FusedKernel::Output& output : kernel.outputs)
      (output.access.strides == strides ? first : rest).push_back(output);
    if (first.size() < program.reductions.size()) {
      AppendPhases(PruneOutputs(kernel, std::move(first)), phases);
      return AppendPhases(PruneOutputs(kernel, std::move(rest)), phases);
    }
  }
  Phases combines;
  for (const TileProgram& stage : stages) AppendCombines(stage, combines);
  phases.push_back(std::make_unique<BoxPhase>(std::move(stages)));
  std::ranges::move(combines, std::back_inserter(phases));
}

}  // namespace fanfold::kernels::cpu
