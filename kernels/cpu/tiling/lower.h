// Lowers a fused kernel to a tile program.

#ifndef FANFOLD_KERNELS_CPU_TILING_LOWER_H_
#define FANFOLD_KERNELS_CPU_TILING_LOWER_H_

#include <vector>

#include "kernels/core/plan.h"
#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Returns one program, or one for each stage of a row kernel. All have the same boxes, and each
// program's workspace and scratch follow those of the one before.
std::vector<TileProgram> LowerToTiles(FusedKernel kernel);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_LOWER_H_
