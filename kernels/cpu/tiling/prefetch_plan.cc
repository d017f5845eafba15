#include "kernels/cpu/tiling/prefetch_plan.h"

#include <algorithm>

namespace fanfold::kernels::cpu {
namespace {

// A smaller tensor stays in L2, and is neither prefetched nor streamed.
constexpr int64_t kMinUncachedTensorBytes = 1 << 19;

// A kernel that moves fewer bytes finds them in the caches, where prefetching only adds work.
constexpr int64_t kMinPrefetchedBytes = 16'000'000;

// A kernel that moves fewer bytes leaves its outputs in the caches, for whoever reads them next.
constexpr int64_t kMinStreamedBytes = 32'000'000;

// In a shorter tile, too many cache lines are shared with its neighbours, and cannot be streamed.
constexpr int64_t kMinStreamedTile = 512;

// How far ahead to prefetch, in bytes.
constexpr int64_t kStepLookahead = 1024;
constexpr int64_t kLookahead = 4096;
constexpr int64_t kMaxShortRunBytes = 32768;

// Loops that are not chains share their prefetches among at most this many tensors, or one each.
constexpr size_t kMaxStepPrefetches = 3;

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

// Streamed stores must all begin their cache lines at the same elements, so their tensors must be
// dense.
void PlanStreaming(int64_t bytes, TileProgram& program) {
  const auto dense = [&](int operand) {
    return program.accesses[operand].strides == DenseStrides(program.extents);
  };
  if (bytes < kMinStreamedBytes || !std::ranges::all_of(program.stored, dense)) return;
  for (int operand : program.stored) {
    const int64_t element_bytes = ElementBytes(program.accesses[operand].dtype);
    program.line_length = std::max(program.line_length, kCacheLine / element_bytes);
    if (ElementCount(program.extents) * element_bytes >= kMinUncachedTensorBytes)
      program.stream = ChooseStream();
  }
}

// Has a stage's longest chain prefetch, for each tile of a tensor, the same tile of the next box.
void PrefetchNextBox(const Access& access, TileProgram& stage) {
  Chain& chain =
      std::ranges::max_element(stage.computes, {}, [](const TileProgram::Compute& compute) {
        return compute.chain.instructions.size();
      })->chain;
  const auto bytes = static_cast<uint8_t>(ElementBytes(access.dtype));
  const auto place = static_cast<uint16_t>(stage.register_offsets.size());
  stage.output_pointers.push_back({static_cast<int>(stage.accesses.size()), place});
  stage.register_offsets.push_back(0);
  stage.accesses.push_back(access);
  chain.prefetched.push_back({{place, bytes}, ElementCount(stage.grid.box) * bytes});
}

}  // namespace

void PlanRowPrefetch(const FusedKernel& kernel, int64_t bytes, std::span<TileProgram> stages) {
  std::vector<Access> uncached = kernel.inputs;
  std::vector<TileProgram*> with_chains;
  for (TileProgram& stage : stages) {
    if (stage.extents != kernel.extents) continue;
    if (stage.grid.tiling.size() >= kMinStreamedTile) PlanStreaming(bytes, stage);
    if (stage.reduces_in_place) stage.ways = kInterleaveWays;
    if (stage.stream == nullptr) {
      for (int operand : stage.stored) uncached.push_back(stage.accesses[operand]);
    }
    if (std::ranges::any_of(stage.computes,
                            [](const auto& compute) { return compute.chain.function; }))
      with_chains.push_back(&stage);
  }
  if (bytes < kMinPrefetchedBytes / 4 || with_chains.empty()) return;
  // Each tensor goes to the stage that has the most time to spare for it.
  const auto spare = [&](const TileProgram* stage) {
    size_t tensors = stage->stream != nullptr ? stage->stored.size() : 0;
    for (const TileProgram::Compute& compute : stage->computes)
      tensors += compute.chain.prefetched.size();
    return stage->cost_per_element / static_cast<double>(tensors + 1);
  };
  for (const Access& access : uncached) {
    if (access.slot != Access::kNoSlot && access.strides == DenseStrides(kernel.extents))
      PrefetchNextBox(access, **std::ranges::max_element(with_chains, {}, spare));
  }
}

void PlanPrefetch(int64_t bytes, TileProgram& program) {
  using Mode = TileProgram::Load::Mode;
  PlanStreaming(bytes, program);
  program.streams_short_sums = bytes >= kMinStreamedBytes && program.reduces_in_place &&
                               program.reductions[0].short_sum != nullptr;
  if (program.reduces_in_place) return PlanPureReduction(program);
  if (bytes < kMinPrefetchedBytes) return;
  std::vector<int> uncached;
  bool gathers = false;
  for (const TileProgram::Load& load : program.loads) {
    gathers = gathers || load.mode == Mode::kGathered;
    if (load.mode != Mode::kInPlace || load.end * load.element_bytes < kMinUncachedTensorBytes)
      continue;
    uncached.push_back(load.operand);
  }
  for (const TileProgram::Load& load : program.loads) {
    if (std::ranges::count(uncached, load.operand) > 0)
      PrefetchInChain(load.operand, load.value, program);
  }
  // A single large input is read in two places at once, unless a repeating tile would then be
  // gathered again. Indices are read in order, so that the first bad one is the one reported.
  if (uncached.size() == 1 && !gathers && program.points < 0) program.ways = 2;
  const bool few = uncached.size() <= std::max(kMaxStepPrefetches, program.computes.size());
  for (int operand : program.stored) {
    const int64_t element_bytes = ElementBytes(program.accesses[operand].dtype);
    if (program.stream != nullptr ||
        ElementCount(program.extents) * element_bytes < kMinUncachedTensorBytes)
      continue;
    uncached.push_back(operand);
    for (const TileProgram::OutputPointer& pointer : program.output_pointers) {
      if (pointer.operand == operand) PrefetchInChain(operand, pointer.place, program);
    }
  }
  if (few) PrefetchInSteps(uncached, program);
}

}  // namespace fanfold::kernels::cpu
