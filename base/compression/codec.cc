#include "base/compression/codec.h"

#include <cmath>
#include <cstring>

namespace fanfold::base {
namespace {

// Whether the loops can use a tile's elements where they lie.
bool IsPaddedFloatArray(const Tile& tile, DType dtype, const void* elements) {
  return dtype == DType::kFloat32 && tile.count == tile.padded_count &&
         reinterpret_cast<uintptr_t>(elements) % alignof(float) == 0;
}

// Returns a tile's elements as padded floats, which are in `copy` if they had to be converted.
const float* PaddedFloats(const Tile& tile, DType dtype, const void* elements,
                          TileArray<float>& copy, const TileLoops& loops) {
  if (IsPaddedFloatArray(tile, dtype, elements)) return static_cast<const float*>(elements);
  loops.of(dtype).load(static_cast<const std::byte*>(elements), tile.count, copy.data());
  std::fill(copy.begin() + tile.count, copy.begin() + tile.padded_count, 0.0F);
  return copy.data();
}

// Whether the tile is finite for certain, judging by the exponents of its scales or its elements.
bool IsSurelyFinite(Compression format, const Tile& tile, const std::byte* encoded) {
  if (IsQuantized(format)) {
    for (int64_t i = 0; i < tile.padded_count / BlockElements(format); ++i) {
      float scale;
      std::memcpy(&scale, encoded + tile.scales + i * sizeof(scale), sizeof(scale));
      if (!std::isfinite(scale * 128)) return false;
    }
    return true;
  }
  const uint16_t exponent = format == Compression::kBFloat16 ? 0x7F80 : 0x7C00;
  uint16_t full = 0;
  for (int64_t i = 0; i < tile.count; ++i) {
    uint16_t bits;
    std::memcpy(&bits, encoded + tile.codes + i * sizeof(bits), sizeof(bits));
    full |= (bits & exponent) == exponent ? 1 : 0;
  }
  return full == 0;
}

}  // namespace

void Encode(Compression format, DType dtype, const std::byte* values, int64_t count,
            std::byte* encoded, Feedback feedback, const TileLoops& loops) {
  TileArray<float> converted, scratch;
  ForEachTile(format, count, [&](const Tile& tile) {
    const float* x =
        PaddedFloats(tile, dtype, values + tile.first * ElementBytes(dtype), converted, loops);
    const float* r = feedback.remainder != nullptr ? feedback.remainder + tile.first : nullptr;
    loops.of(format).encode(
        tile, x, r != nullptr ? PaddedFloats(tile, DType::kFloat32, r, scratch, loops) : nullptr,
        encoded);
    if (feedback.next_remainder == nullptr) return;
    float* next = feedback.next_remainder + tile.first;
    if (r == nullptr) {
      std::fill_n(next, tile.count, 0.0F);
    } else if (r != next) {
      std::copy_n(r, tile.count, next);
    }
    loops.of(format).decode(tile, encoded, scratch.data());
    loops.carry(x, scratch.data(), tile.count, next);
  });
}

void Decode(Compression format, const std::byte* encoded, int64_t count, DType dtype,
            std::byte* values, const TileLoops& loops) {
  TileArray<float> decoded;
  ForEachTile(format, count, [&](const Tile& tile) {
    std::byte* elements = values + tile.first * ElementBytes(dtype);
    if (IsPaddedFloatArray(tile, dtype, elements))
      return loops.of(format).decode(tile, encoded, reinterpret_cast<float*>(elements));
    loops.of(format).decode(tile, encoded, decoded.data());
    loops.of(dtype).store(decoded.data(), tile.count, elements);
  });
}

void AddDifferences(Compression format, const std::byte* encoded, int64_t count, DType dtype,
                    const std::byte* weights, std::byte* sums, const TileLoops& loops) {
  TileArray<float> differences;
  ForEachTile(format, count, [&](const Tile& tile) {
    const int64_t offset = tile.first * ElementBytes(dtype);
    if (weights != sums)
      std::memcpy(sums + offset, weights + offset, tile.count * ElementBytes(dtype));
    loops.of(format).decode(tile, encoded, differences.data());
    loops.of(dtype).add(differences.data(), tile.count, sums + offset);
  });
}

std::optional<int64_t> FindNotFinite(Compression format, const std::byte* encoded, int64_t count) {
  std::optional<int64_t> found;
  TileArray<float> decoded;
  ForEachTile(format, count, [&](const Tile& tile) {
    if (found || IsSurelyFinite(format, tile, encoded)) return;
    FastestTileLoops().of(format).decode(tile, encoded, decoded.data());
    for (int64_t i = 0; i < tile.count && !found; ++i) {
      if (!std::isfinite(decoded[i])) found = tile.first + i;
    }
  });
  return found;
}

}  // namespace fanfold::base
