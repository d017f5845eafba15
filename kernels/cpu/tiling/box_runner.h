// Runs one task of a fused kernel: walks its boxes tile by tile, and keeps their sums.

#ifndef FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_
#define FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_

#include <cstdint>
#include <optional>

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Takes each of a task's boxes through all the stages. If boxes are sliced, it runs their slice for
// `pass`.
std::optional<Fault> RunBoxes(std::span<const TileProgram> stages, int64_t pass, int64_t task,
                              const Launch& launch);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_BOX_RUNNER_H_
