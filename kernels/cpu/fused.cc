// A fused kernel's phases: its boxes, then the joining of any partial sums.

#include <algorithm>

#include "kernels/core/restrict.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/phase.h"
#include "kernels/cpu/tile_program.h"

namespace fanfold::kernels::cpu {
namespace {

class BoxPhase final : public Phase {
 public:
  explicit BoxPhase(TileProgram program) : program_(std::move(program)) {
    tasks = program_.grid.tasks();
    scratch_bytes = program_.scratch_bytes;
    cost = program_.cost_per_element * static_cast<double>(ElementCount(program_.extents));
  }

  std::optional<Fault> Run(int64_t task, const Launch& launch) const override {
    return RunBox(program_, task, launch);
  }

 private:
  const TileProgram program_;
};

// Joins the splits of one reduction pairwise, a block of its elements at a time.
class JoinPhase final : public Phase {
 public:
  JoinPhase(const TileProgram::Reduction& reduction, int slot)
      : slot_(slot),
        size_(reduction.size),
        pitch_(reduction.pitch),
        splits_(reduction.splits),
        offset_(reduction.scratch_offset),
        element_bytes_(ElementBytes(reduction.dtype)),
        divisor_(reduction.divisor),
        fold_(ChooseFold(reduction.op, WideDType(reduction.dtype))),
        round_(ChooseRound(reduction.dtype)) {
    tasks = CeilDiv(size_, kBlock);
    cost = 4 * static_cast<double>(size_ * splits_);
  }

  std::optional<Fault> Run(int64_t task, const Launch& launch) const override {
    const int64_t first = task * kBlock;
    const int64_t count = std::min(kBlock, size_ - first);
    std::byte* sums = launch.scratch + offset_ + first * 8;
    Join(sums, splits_, count);
    round_(sums, count, divisor_, launch.slots[slot_] + first * element_bytes_);
    return std::nullopt;
  }

 private:
  static constexpr int64_t kBlock = 512;

  // Leaves the result in the first split.
  void Join(std::byte* sums, int64_t splits, int64_t count) const {
    if (splits == 1) return;
    std::byte* second = sums + splits / 2 * pitch_ * 8;
    Join(sums, splits / 2, count);
    Join(second, splits - splits / 2, count);
    fold_(second, count, Elementwise(), {}, sums);
  }

  const int slot_;
  const int64_t size_, pitch_, splits_, offset_, element_bytes_;
  const double divisor_;
  const FoldFunction fold_;
  const RoundFunction round_;
};

}  // namespace

void AppendPhases(const FusedKernel& kernel, Phases& phases) {
  TileProgram program = LowerToTiles(kernel);
  if (!program.grid.economical && !program.reductions.empty()) {
    // Reductions along one set of axes go first, alone. Stores go last, since one may replace an
    // input.
    const Shape& strides = program.accesses[program.reductions[0].operand].strides;
    std::vector<FusedKernel::Output> first;
    std::vector<FusedKernel::Output> rest;
    for (const FusedKernel::Output& output : kernel.outputs)
      (output.access.strides == strides ? first : rest).push_back(output);
    if (first.size() < program.reductions.size()) {
      AppendPhases(Restrict(kernel, std::move(first)), phases);
      return AppendPhases(Restrict(kernel, std::move(rest)), phases);
    }
  }
  Phases joins;
  for (const TileProgram::Reduction& reduction : program.reductions) {
    if (reduction.splits > 1)
      joins.push_back(
          std::make_unique<JoinPhase>(reduction, program.accesses[reduction.operand].slot));
  }
  phases.push_back(std::make_unique<BoxPhase>(std::move(program)));
  std::ranges::move(joins, std::back_inserter(phases));
}

}  // namespace fanfold::kernels::cpu
