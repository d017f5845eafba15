// A fused kernel as the loops to run on each tile, with a place in the thread's workspace for each
// value and accumulator.

#ifndef FANFOLD_KERNELS_CPU_TILING_TILE_PROGRAM_H_
#define FANFOLD_KERNELS_CPU_TILING_TILE_PROGRAM_H_

#include <vector>

#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/parallel/phase.h"
#include "kernels/cpu/simd/moves.h"
#include "kernels/cpu/simd/reductions.h"
#include "kernels/cpu/simd/steps.h"
#include "kernels/cpu/tiling/grid.h"

namespace fanfold::kernels::cpu {

// An "operand" indexes `accesses`, and a "value" the kernel's code. A "place" is a value's
// register, or one of the further pointers that chains use.
struct TileProgram {
  struct Load {
    enum class Mode : uint8_t {
      kInPlace,  // The tile is contiguous in the tensor, and is read there.
      kUniform,  // One element serves the whole tile.
      kGathered,
      kIota,
    };

    Mode mode = Mode::kInPlace;
    int operand = 0, value = 0;
    int64_t element_bytes = 0;
    int64_t start = 0;  // In the slot, in elements.
    int64_t end = 0;    // One past the last element that the kernel reads there.
    bool reduced = false;
    GatherLayout layout;
    GatherFunction gather = nullptr;
    int64_t needed_count = kMaxTileSize;  // The elements of a tile that its readers need.
  };

  struct Constant {
    int value = 0;
    int64_t element = 0;  // In its dtype, in the first bytes.
    GatherFunction fill = nullptr;
  };

  // A loop's Prefetch, from the place of an operand's current tile.
  struct Lookahead {
    int operand = 0;
    int64_t distance = 0, bytes = 0;  // No bytes, no prefetch.
  };

  // A step, or a chain if it has a function.
  struct Compute {
    Step step;
    Fault fault;
    Lookahead lookahead;
    Chain chain;
  };

  // A place that follows an output, or its accumulators, from tile to tile.
  struct OutputPointer {
    int operand = 0, place = 0;
  };

  // Of a value that no chain computes.
  struct Store {
    int operand = 0, value = 0;
    int64_t element_bytes = 0;
    bool direct = false;  // The value's step may write whole strips straight to the tensor.
    Lookahead lookahead;
  };

  struct Reduction {
    int operand = 0, value = 0;
    Primitive op = Primitive::kSum;
    DType dtype = DType::kFloat32;  // The result's.
    double divisor = 1;
    ReductionLayout layout;
    ReduceFunction reduce = nullptr;  // Null if a chain does it.
    RoundFunction round = nullptr;
    int64_t sums_offset = 0;

    // See CompletesInTile. Set, it is the points that each element of the result has.
    int64_t points_in_tile = 0;
    ShortSumFunction short_sum = nullptr;  // If set, it does for both `reduce` and `round`.

    // See UsesTileSums. Set, it is `reduce` that stacks tiles, and this that folds the stack.
    ReduceFunction reduce_tile_sums = nullptr;
    int64_t tile_sums_offset = 0;
    int64_t tile_sums_extent = 0;  // Its length along the tile's first axis.
    int tile_sums_place = -1;      // If a chain adds to it.

    // If `partial`, each split has `size` partial sums in the scratch, `pitch` apart, and `round`
    // only copies.
    bool partial = false;
    int64_t size = 0, pitch = 0, splits = 1;
    int64_t scratch_offset = 0;
  };

  Shape extents;
  Grid grid;
  std::vector<Access> accesses;           // Inputs, then outputs, then any `points`.
  std::vector<int64_t> register_offsets;  // By place: an offset in the workspace.
  std::vector<Constant> constants;
  std::vector<Load> scalars;  // Tensors of one element, loaded once.
  std::vector<Load> loads;
  std::vector<Compute> invariants;  // The same for every tile, and so run once.
  std::vector<Compute> uniforms;    // The same all over a tile, and so run on one strip.
  std::vector<Compute> computes;
  std::vector<OutputPointer> output_pointers;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  std::vector<int> stored;                        // The operands that are not reductions.
  std::optional<Executable::Copy> optional_copy;  // If set, it is the only store.

  // If the kernel checks indices: an operand with no memory, whose offset counts its points.
  int points = -1;

  // Set, stores bypass the caches, and chains align their passes to this many elements.
  StreamFunction stream = nullptr;
  int64_t line_length = 1;

  // The kernel only folds one tensor where it lies, and perhaps copies it, so its folds can take
  // all strands at once.
  bool reduces_in_place = false;

  // Tiles are taken from `ways` places in turn, or all at once by folds in place.
  int64_t ways = 1;
  int64_t reduce_lookahead = 0;  // As in Strands.

  int64_t workspace_bytes = 0;
  int64_t scratch_bytes = 0;
  double cost_per_element = 0;
};

// Gives back the spare room of its lists, which a cached executable would keep for long.
void ShrinkToFit(TileProgram& program);

// The heap and generated code that a program owns.
int64_t OwnedBytes(const TileProgram& program);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_TILE_PROGRAM_H_
