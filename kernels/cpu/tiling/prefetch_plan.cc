#include "kernels/cpu/tiling/prefetch_plan.h"

#include <algorithm>

namespace fanfold::kernels::cpu {
namespace {

// A smaller tensor stays in L2, and is neither prefetched nor streamed.
constexpr int64_t kMinUncachedTensorBytes = 1 << 19;

// A kernel that moves fewer bytes finds them in the caches, where prefetching only adds work.
constexpr int64_t kMinPrefetchedBytes = 16'000'000;

// A kernel that moves fewer bytes leaves its outputs in the caches, for whoever reads them next.
constexpr int64_t kMinStreamedBytes = 48'000'000;

// How far ahead to prefetch, in bytes.
constexpr int64_t kStepLookahead = 1024;
constexpr int64_t kLookahead = 2048;
constexpr int64_t kMaxShortRunBytes = 8192;

// With more inputs than this and little to compute, the processor's own prefetcher keeps memory
// busy, and explicit prefetches get in its way.
constexpr size_t kMaxPrefetchedInputs = 3;

// Returns the distance in elements from a tile to the data to prefetch. If the box's contiguous
// runs are short, that data is in the next run.
int64_t PrefetchDistance(const Grid& grid, const Access& access, int64_t lookahead) {
  const int64_t along = lookahead / ElementBytes(access.dtype);
  int axis = static_cast<int>(grid.box.size()) - 1;
  while (axis > 0 && grid.counts[axis] == 1) --axis;
  if (grid.box[axis] * access.strides[axis] * ElementBytes(access.dtype) > kMaxShortRunBytes)
    return along;
  while (--axis >= 0) {
    if (grid.box[axis] > 1) return access.strides[axis];
  }
  return along;
}

// Assigns the tile's loops to the operands in turn. Each loop prefetches an equal part of its
// operand's tile.
void PrefetchInSteps(const std::vector<int>& operands, TileProgram& program) {
  struct Loop {
    TileProgram::Lookahead* lookahead;
    int64_t iterations;
  };
  const int64_t tile = program.grid.tiling.size();
  std::vector<Loop> loops;
  for (TileProgram::Compute& compute : program.computes) {
    if (compute.chain.function == nullptr)
      loops.push_back({&compute.lookahead, CeilDiv(tile, kStrip)});
  }
  for (TileProgram::Store& store : program.stores) {
    if (program.stream != nullptr)
      loops.push_back({&store.lookahead, CeilDiv(tile * store.element_bytes, kCacheLine)});
  }
  for (size_t first = 0; first < operands.size(); ++first) {
    const Access& access = program.accesses[operands[first]];
    const int64_t bytes = ElementBytes(access.dtype);
    int64_t distance = PrefetchDistance(program.grid, access, kStepLookahead) * bytes;
    for (size_t i = first; i < loops.size(); i += operands.size()) {
      const int64_t share = CeilDiv(tile * bytes, CeilDiv(loops.size() - first, operands.size()));
      *loops[i].lookahead = {operands[first], std::exchange(distance, distance + share),
                             std::min(CeilDiv(share, loops[i].iterations), Prefetch::kMaxBytes)};
    }
  }
}

// Makes the first chain that touches an operand prefetch it. The operand is at `place`.
void PrefetchInChain(int operand, int place, TileProgram& program) {
  const Access& access = program.accesses[operand];
  for (TileProgram::Compute& compute : program.computes) {
    for (const ChainInstruction& instruction : compute.chain.instructions) {
      const ChainInstruction::Place touched =
          instruction.load_before.index == place ? instruction.load_before : instruction.place;
      if (touched.index != place) continue;
      const int64_t distance = PrefetchDistance(program.grid, access, kLookahead);
      return compute.chain.prefetched.push_back({touched, distance * touched.scale});
    }
  }
}

// Short runs of columns are not read in the order of memory. They prefetch the whole next tile, and
// are not interleaved.
void PlanPureReduction(TileProgram& program) {
  const TileProgram::Reduction& first = program.reductions[0];
  const bool in_order =
      first.layout.rows || first.layout.length == 0 || first.reduce_tile_sums != nullptr;
  const Access& input = program.accesses[program.loads[0].operand];
  const int64_t tile_bytes = program.grid.tiling.size() * ElementBytes(input.dtype);
  program.ways = in_order ? kInterleaveWays : 1;
  program.reduce_lookahead =
      PrefetchDistance(program.grid, input, in_order ? kLookahead : tile_bytes);
}

}  // namespace

void PlanPrefetch(int64_t bytes, TileProgram& program) {
  using Mode = TileProgram::Load::Mode;
  if (program.reduces_in_place) {
    if (bytes >= kMinStreamedBytes && !program.stored.empty()) program.stream = ChooseStream();
    return PlanPureReduction(program);
  }
  if (bytes < kMinPrefetchedBytes) return;
  std::vector<int> uncached;
  bool gathers = false;
  for (const TileProgram::Load& load : program.loads) {
    gathers = gathers || load.mode == Mode::kGathered;
    if (load.mode != Mode::kInPlace ||
        (load.end - load.start) * load.element_bytes < kMinUncachedTensorBytes)
      continue;
    uncached.push_back(load.operand);
  }
  for (const TileProgram::Load& load : program.loads) {
    if (uncached.size() <= kMaxPrefetchedInputs && std::ranges::count(uncached, load.operand) > 0)
      PrefetchInChain(load.operand, load.value, program);
  }
  // A single large input is read in two places at once, unless a repeating tile would then be
  // gathered again. Indices are read in order, so that the first bad one is the one reported.
  if (uncached.size() == 1 && !gathers && program.points < 0) program.ways = 2;
  const bool few = uncached.size() <= std::max(kMaxPrefetchedInputs, program.computes.size());
  for (int operand : program.stored) {
    const int64_t element_bytes = ElementBytes(program.accesses[operand].dtype);
    program.line_length = std::max(program.line_length, kCacheLine / element_bytes);
    if (ElementCount(program.extents) * element_bytes < kMinUncachedTensorBytes) continue;
    if (bytes >= kMinStreamedBytes) {
      program.stream = ChooseStream();
      continue;
    }
    uncached.push_back(operand);
    for (const TileProgram::OutputPointer& pointer : program.output_pointers) {
      if (pointer.operand == operand) PrefetchInChain(operand, pointer.place, program);
    }
  }
  if (few) PrefetchInSteps(uncached, program);
}

}  // namespace fanfold::kernels::cpu
