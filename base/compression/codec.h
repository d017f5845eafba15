// Encodes and decodes compressed tensors, with the same bits on every instruction set.
//
// Each function takes a run of `count` elements that starts at a page of its tensor, and ends with
// a page or with the tensor. Page p starts at element p * PageElements(format) and at encoded byte
// p * kPageBytes, and the run has EncodedBytes(format, count) encoded bytes. `format` is not kNone,
// and `dtype` is a float. Values and encoded bytes need no alignment, and must not overlap.

#ifndef FANFOLD_BASE_COMPRESSION_CODEC_H_
#define FANFOLD_BASE_COMPRESSION_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/compression/format.h"
#include "base/compression/tile_loops.h"
#include "fanfold/dtype.h"

namespace fanfold::base {

// The error feedback of a run, with one float for each element. The two may be the same array.
struct Feedback {
  const float* remainder = nullptr;  // Null stands for zeros.
  float* next_remainder = nullptr;   // Null if it is not wanted.
};

void Encode(Compression format, DType dtype, const std::byte* values, int64_t count,
            std::byte* encoded, Feedback feedback = {},
            const TileLoops& loops = FastestTileLoops());

// Writes the encoded values, rounded to `dtype`. Any bytes are safe to decode.
void Decode(Compression format, const std::byte* encoded, int64_t count, DType dtype,
            std::byte* values, const TileLoops& loops = FastestTileLoops());

// Writes `weights` plus a step's encoded differences to `sums`, which may be `weights` itself.
void AddDifferences(Compression format, const std::byte* encoded, int64_t count, DType dtype,
                    const std::byte* weights, std::byte* sums,
                    const TileLoops& loops = FastestTileLoops());

// The index of the first element whose value is a NaN or an infinity in float32.
std::optional<int64_t> FindNotFinite(Compression format, const std::byte* encoded, int64_t count);

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COMPRESSION_CODEC_H_
