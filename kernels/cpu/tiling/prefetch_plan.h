// Plans how a tile program keeps memory busy while it computes.

#ifndef FANFOLD_KERNELS_CPU_TILING_PREFETCH_PLAN_H_
#define FANFOLD_KERNELS_CPU_TILING_PREFETCH_PLAN_H_

#include <cstdint>

#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// Chooses the interleaving, the prefetches and whether stores stream, for a kernel whose tensors
// total `bytes`.
void PlanPrefetch(int64_t bytes, TileProgram& program);

// The same for the stages of a row kernel. Only the first stage to touch a box would wait for
// memory, so the stages share the work of prefetching the next box.
void PlanRowPrefetch(const FusedKernel& kernel, int64_t bytes, std::span<TileProgram> stages);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_PREFETCH_PLAN_H_
