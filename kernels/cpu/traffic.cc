// How a tile program keeps memory busy while it computes.

#include <algorithm>

#include "kernels/cpu/tile_program.h"

namespace fanfold::kernels::cpu {
namespace {

// A smaller tensor stays in L2, and is neither prefetched nor streamed.
constexpr int64_t kSmallestDistant = 1 << 19;

// A kernel that moves fewer bytes leaves its outputs in the caches, for whoever reads them next.
constexpr int64_t kSmallestStreamed = 48'000'000;

// How far ahead to prefetch, in bytes.
constexpr int64_t kStepLookahead = 1024;
constexpr int64_t kFoldLookahead = 2048;
constexpr int64_t kLongestShortRun = 8192;

// With more inputs and little to compute, the processor's own prefetcher keeps memory busy, and
// ours gets in its way.
constexpr size_t kMostPrefetchedInputs = 3;

// The elements from a tile to the one to prefetch, which after a short run is in the box's next
// run.
int64_t PrefetchDistance(const Grid& grid, const Access& access, int64_t lookahead) {
  const int64_t along = lookahead / ElementBytes(access.dtype);
  int axis = static_cast<int>(grid.box.size()) - 1;
  while (axis > 0 && grid.counts[axis] == 1) --axis;
  if (grid.box[axis] * access.strides[axis] * ElementBytes(access.dtype) > kLongestShortRun)
    return along;
  while (--axis >= 0) {
    if (grid.box[axis] > 1) return access.strides[axis];
  }
  return along;
}

// Deals the tile's loops out to the operands, and each operand's tile out to its loops.
void SharePrefetches(const std::vector<int>& operands, TileProgram& program) {
  struct Loop {
    TileProgram::Lookahead* lookahead;
    int64_t iterations;
  };
  const int64_t tile = program.grid.tiling.size();
  std::vector<Loop> loops;
  for (TileProgram::Compute& compute : program.computes) {
    if (!compute.uniform) loops.push_back({&compute.lookahead, CeilDiv(tile, kStrip)});
  }
  for (TileProgram::Store& store : program.stores) {
    if (store.streamed)
      loops.push_back({&store.lookahead, CeilDiv(tile * store.element_bytes, kLine)});
  }
  for (size_t first = 0; first < operands.size(); ++first) {
    const Access& access = program.accesses[operands[first]];
    const int64_t bytes = ElementBytes(access.dtype);
    int64_t distance = PrefetchDistance(program.grid, access, kStepLookahead) * bytes;
    for (size_t i = first; i < loops.size(); i += operands.size()) {
      const int64_t share = CeilDiv(tile * bytes, CeilDiv(loops.size() - first, operands.size()));
      *loops[i].lookahead = {operands[first], std::exchange(distance, distance + share),
                             std::min(CeilDiv(share, loops[i].iterations), Prefetch::kMostBytes)};
    }
  }
}

}  // namespace

void PlanTraffic(int64_t bytes, TileProgram& program) {
  using Mode = TileProgram::Load::Mode;
  if (program.folds_in_place) {
    program.strands = kStrands;
    program.fold_lookahead = PrefetchDistance(program.grid, program.accesses[0], kFoldLookahead);
    return;
  }
  std::vector<int> distant;
  bool gathers = false;
  for (const TileProgram::Load& load : program.loads) {
    if (load.mode == Mode::kInPlace && load.tensor_size * load.element_bytes >= kSmallestDistant)
      distant.push_back(load.operand);
    gathers = gathers || load.mode == Mode::kGathered;
  }
  // A lone input is read in two places, unless that would mean gathering a repeating tile again.
  if (distant.size() == 1 && !gathers) program.strands = 2;
  const bool prefetches =
      distant.size() <= std::max(kMostPrefetchedInputs, program.computes.size());
  for (TileProgram::Store& store : program.stores) {
    if (ElementCount(program.extents) * store.element_bytes < kSmallestDistant) continue;
    store.streamed = bytes >= kSmallestStreamed;
    if (!store.streamed) distant.push_back(store.operand);
  }
  if (prefetches) SharePrefetches(distant, program);
}

}  // namespace fanfold::kernels::cpu
