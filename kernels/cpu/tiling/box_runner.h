// Runs one task of a fused kernel: walks its box tile by tile, and keeps the box's sums.

#ifndef FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_
#define FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_

#include <cstdint>
#include <optional>

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Runs box number `task` of the grid or, if boxes are sliced, its slice for `pass`.
std::optional<Fault> RunBox(const TileProgram& program, int64_t pass, int64_t task,
                            const Launch& launch);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_
