// A tile program is a fused kernel in the form that the CPU runs: the loops to run on each tile,
// and where each value and accumulator lies in the thread's workspace.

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

// An "operand" is an index into `accesses`, and a "value" is an index into the kernel's code. A
// "register" is the part of the workspace that holds a value for one tile. A "place" is an index
// into the table of pointers that loops read: the values come first, and then the extra pointers
// that chains use.
struct TileProgram {
  // The slot of a value that the stages of a row kernel pass on. Such a value is held for one box,
  // at its access's offset in memory that the stages share.
  static constexpr int kBoxSlot = -2;

  struct Load {
    enum class Mode : uint8_t {
      kInPlace,    // The tile is contiguous in the tensor, and is read there.
      kUniform,    // One element serves the whole tile.
      kBroadcast,  // The same, and only chains read it, straight from the tensor.
      kGathered,
      kIota,
    };

    Mode mode = Mode::kInPlace;
    int operand = 0, value = 0;
    int64_t element_bytes = 0;
    int64_t end = 0;  // One past the last element that the kernel reads, counted from its first.
    // Whether a ReduceFunction reads this value, and so reads past the tile.
    bool reduced = false;
    GatherLayout layout;
    GatherFunction gather = nullptr;
    int64_t needed_count = kMaxTileSize;  // How many elements of a tile need to be gathered.
  };

  struct Constant {
    int value = 0;
    int64_t element = 0;  // The constant in its own dtype, in the first bytes.
    GatherFunction fill = nullptr;
  };

  // Describes a loop's Prefetch, relative to the address of an operand's current tile.
  struct Lookahead {
    int operand = 0;
    int64_t distance = 0, bytes = 0;  // If `bytes` is 0, nothing is prefetched.
  };

  // One loop: the chain if that has a function, and otherwise the step.
  struct Compute {
    Step step;
    Fault fault;
    Lookahead lookahead;
    Chain chain;
  };

  // A place that points at the current tile of an output, or of its accumulators.
  struct OutputPointer {
    int operand = 0, place = 0;
  };

  // The store of a value that no chain computes, or whose tile is not contiguous in the tensor.
  struct Store {
    int operand = 0, value = 0;
    int64_t element_bytes = 0;
    bool direct = false;  // Whether the value's step may write whole strips straight to the tensor.
    bool may_stream = false;
    ScatterFunction scatter = nullptr;  // Null for a contiguous tile.
    GatherLayout layout;
    Lookahead lookahead;
  };

  struct Reduction {
    int operand = 0, value = 0;
    Primitive op = Primitive::kSum;
    DType dtype = DType::kFloat32;  // The dtype of the result.
    double divisor = 1;
    ReductionLayout layout;
    ReduceFunction reduce = nullptr;  // Null if a chain does the reduction.
    RoundFunction round = nullptr;
    int64_t sums_offset = 0;

    // If CompletesInTile, the number of points behind each element of the result. Otherwise 0.
    int64_t points_in_tile = 0;
    ShortSumFunction short_sum = nullptr;  // If set, it replaces both `reduce` and `round`.

    // Set if UsesTileSums. `reduce` then adds each tile to the tile sums, and this function reduces
    // those.
    ReduceFunction reduce_tile_sums = nullptr;
    int64_t tile_sums_offset = 0;
    int64_t tile_sums_extent = 0;  // Their extent along the tile's first axis.
    int tile_sums_place = -1;      // Set if a chain adds to them.

    // If `partial`, each split writes `size` partial sums to the scratch, and splits lie `pitch`
    // apart. `round` then only copies.
    bool partial = false;
    int64_t size = 0, pitch = 0, splits = 1;
    int64_t scratch_offset = 0;
  };

  Shape extents;
  Grid grid;
  std::vector<Access> accesses;  // Inputs, then outputs, then `points` or tensors to prefetch.
  std::vector<int64_t> register_offsets;  // By place: an offset in the workspace.
  std::vector<Constant> constants;
  std::vector<Load> scalars;  // Tensors of one element, loaded once.
  std::vector<Load> loads;
  std::vector<Compute> invariants;  // These give the same result for every tile, and so run once.
  std::vector<Compute> uniforms;    // These are uniform over a tile, and so run on one strip.
  std::vector<Compute> computes;
  std::vector<OutputPointer> output_pointers;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  std::vector<int> stored;  // The operands that are outputs, but not reductions or in kBoxSlot.
  std::optional<Executable::Copy> optional_copy;  // If set, it is the only store.

  // If the kernel checks indices, this is an operand with no memory, whose offset is the position
  // of the current tile among the kernel's points.
  int points = -1;

  // If `stream` is set, stores bypass the caches, and chains start their whole groups at a multiple
  // of `line_length` elements.
  StreamFunction stream = nullptr;
  int64_t line_length = 1;
  bool streams_short_sums = false;  // Whether the results of a ShortSumFunction bypass them.

  // Whether the kernel only reduces one dense tensor, and perhaps copies it. Its tiles are then
  // read where they lie, and all interleaved ones in a single call.
  bool reduces_in_place = false;

  // Whether chains do all of a tile's work, and nothing but their pointers changes between tiles.
  bool chains_only = false;

  // The number of distant parts of a box whose tiles are interleaved. They take turns, unless
  // `reduces_in_place`.
  int64_t ways = 1;
  int64_t reduce_lookahead = 0;  // See Interleave::lookahead.

  // The program's part of the thread's workspace.
  int64_t workspace_offset = 0, workspace_bytes = 0;
  int64_t scratch_bytes = 0;
  double cost_per_element = 0;
};

// Frees the spare capacity of the program's vectors, since a cached executable lives long.
void ShrinkToFit(TileProgram& program);

// The heap that a program owns.
int64_t OwnedBytes(const TileProgram& program);

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_TILE_PROGRAM_H_
