// Reduces encoded tensors without decoding them into memory. A tile's codes go into its float64
// sums, term by term, and on to the result while they are in the first-level cache.
//
// The runs are those of codec.h. `out` overlaps no term.

#ifndef FANFOLD_BASE_COMPRESSION_REDUCE_H_
#define FANFOLD_BASE_COMPRESSION_REDUCE_H_

#include <cstddef>
#include <optional>
#include <span>

#include "base/compression/tile_loops.h"

namespace fanfold::base {

struct EncodedTerm {
  const std::byte* encoded;
  double weight = 1;
};

// The result is (start + the sum of weight times value, in order) / divisor.
struct EncodedSum {
  std::span<const EncodedTerm> terms;
  double start = 0;  // A start of -0 keeps the sign of a lone zero.
  double divisor = 1;
};

// Writes the sum as `out_dtype`, which is float32 or float64. Without one, rounds it to float32 and
// encodes that.
void SumEncoded(Compression format, const EncodedSum& sum, int64_t count,
                std::optional<DType> out_dtype, std::byte* out,
                const TileLoops& loops = FastestTileLoops());

// Encodes the largest or the smallest value of each element, or a NaN if any term has one. There
// is at least one term, and weights play no part.
void ExtremeOfEncoded(Compression format, std::span<const EncodedTerm> terms, bool largest,
                      int64_t count, std::byte* out, const TileLoops& loops = FastestTileLoops());

// The sum of the squares of a run's values, in float64. It is finite exactly if they all are. With
// kNone, the bytes are elements of `dtype`, which is a float of up to 32 bits.
double SumOfSquares(Compression format, DType dtype, const std::byte* bytes, int64_t count,
                    const TileLoops& loops = FastestTileLoops());

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COMPRESSION_REDUCE_H_
