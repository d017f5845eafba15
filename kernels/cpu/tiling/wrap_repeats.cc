#include "kernels/cpu/tiling/wrap_repeats.h"

#include <algorithm>
#include <numeric>

namespace fanfold::kernels::cpu {
namespace {

bool OnlyChainsRead(const TileProgram& program, int value) {
  const auto steps_on = [&](const TileProgram::Compute& compute) {
    return std::ranges::count(std::span(compute.step.operands).first(compute.step.arity), value) >
           0;
  };
  return std::ranges::none_of(program.computes, steps_on) &&
         std::ranges::count(program.stores, value, &TileProgram::Store::value) == 0 &&
         std::ranges::count(program.reductions, value, &TileProgram::Reduction::value) == 0;
}

void Wrap(int index, int64_t period, TileProgram& program) {
  for (TileProgram::Compute& compute : program.computes) {
    for (ChainInstruction& instruction : compute.chain.instructions) {
      for (ChainInstruction::Place* place : {&instruction.load_before, &instruction.place}) {
        if (place->index != index) continue;
        place->wraps = true;
        compute.chain.period = period;
      }
    }
  }
}

}  // namespace

void WrapRepeats(TileProgram& program) {
  const Tiling& tiling = program.grid.tiling;
  const int64_t period = std::lcm(tiling.inner, kStrip);
  // A chain whose stores stream may begin anywhere in a period, so it cannot wrap.
  if (2 * period > tiling.size() || program.stream != nullptr) return;
  for (TileProgram::Load& load : program.loads) {
    if (load.mode == TileProgram::Load::Mode::kGathered &&
        program.accesses[load.operand].strides[tiling.cut] == 0 &&
        OnlyChainsRead(program, load.value)) {
      load.needed_count = period;
      Wrap(load.value, period, program);
    }
  }
  for (TileProgram::Reduction& r : program.reductions) {
    // A float64 sum may take only so many consecutive additions; see kMaxAdditions in grid.cc.
    if (r.tile_sums_place < 0 || r.dtype == DType::kFloat64) continue;
    r.tile_sums_extent = period / tiling.inner;
    Wrap(r.tile_sums_place, period, program);
  }
}

}  // namespace fanfold::kernels::cpu
