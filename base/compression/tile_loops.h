// The codec's SIMD loops, compiled once for each instruction set. All sets give the same bits.

#ifndef FANFOLD_BASE_COMPRESSION_TILE_LOOPS_H_
#define FANFOLD_BASE_COMPRESSION_TILE_LOOPS_H_

#include <array>
#include <cstddef>
#include <span>

#include "base/compression/tile.h"

namespace fanfold::base {

// No two arrays of one call overlap. Those of bytes need no alignment.
struct TileLoops {
  // `encoded` is the start of the run, and the other arrays have the tile's padded count.
  struct ForFormat {
    // `remainder` may be null.
    void (*encode)(const Tile& tile, const float* values, const float* remainder,
                   std::byte* encoded);
    void (*decode)(const Tile& tile, const std::byte* encoded, float* values);
    void (*accumulate)(const Tile& tile, const std::byte* encoded, double weight, double* sums);
  };

  // The bytes are elements of a float dtype.
  struct ForDType {
    void (*load)(const std::byte* elements, int64_t count, float* values);
    void (*store)(const float* values, int64_t count, std::byte* elements);
    void (*add)(const float* values, int64_t count, std::byte* elements);
  };

  const ForFormat& of(Compression format) const { return formats[static_cast<size_t>(format) - 1]; }
  const ForDType& of(DType dtype) const { return dtypes[static_cast<size_t>(dtype)]; }

  const char* instruction_set;
  std::array<ForFormat, kAllCompressions.size()> formats;
  std::array<ForDType, 4> dtypes;

  // Adds values - decoded to the remainder, where `decoded` is finite.
  void (*carry)(const float* values, const float* decoded, int64_t count, float* remainder);
  void (*divide)(double divisor, int64_t count, double* sums);

  // Keeps the larger or the smaller of each pair in `extremes`, or a NaN if either is one.
  void (*keep_extremes)(bool largest, const float* values, int64_t count, float* extremes);

  // `values` are `count` float32 elements. Every set adds their squares in the same order.
  double (*sum_squares)(const std::byte* values, int64_t count);
};

// The loops that this processor can run, with the fastest last.
std::span<const TileLoops> SupportedTileLoops();

inline const TileLoops& FastestTileLoops() { return SupportedTileLoops().back(); }

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COMPRESSION_TILE_LOOPS_H_
