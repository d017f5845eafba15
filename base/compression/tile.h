// A tile is the unit of the codec's work: whole blocks of one page, few enough that their floats
// stay in the first-level cache from one SIMD loop to the next.

#ifndef FANFOLD_BASE_COMPRESSION_TILE_H_
#define FANFOLD_BASE_COMPRESSION_TILE_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/compression/format.h"

namespace fanfold::base {

inline constexpr int64_t kTileElements = 1024;

template <typename T>
struct alignas(64) TileArray : std::array<T, kTileElements> {};

struct Tile {
  int64_t first, count;   // Its elements in the run.
  int64_t padded_count;   // With the zeros that fill a tensor's last block.
  int64_t scales, codes;  // Where these start among the run's encoded bytes.
};

// Calls visit(tile) for each tile of a run of whole pages, in order.
template <typename Visitor>
void ForEachTile(Compression format, int64_t count, Visitor visit) {
  const bool quantized = IsQuantized(format);
  const int64_t block = quantized ? BlockElements(format) : 1;
  const int64_t code_bytes = quantized ? BlockCodeBytes(format) : 2;
  const int64_t page_elements = PageElements(format), tile_blocks = kTileElements / block;
  for (int64_t start = 0, page = 0; start < count; start += page_elements, page += kPageBytes) {
    const int64_t blocks = (std::min(page_elements, count - start) + block - 1) / block;
    const int64_t codes = page + (quantized ? 4 * blocks + 4 : 0);
    for (int64_t i = 0; i < blocks; i += tile_blocks) {
      const int64_t first = start + i * block, padded = std::min(tile_blocks, blocks - i) * block;
      visit(Tile{first, std::min(padded, count - first), padded, page + 4 * i,
                 codes + i * code_bytes});
    }
  }
}

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COMPRESSION_TILE_H_
