#include "base/compression/reduce.h"

#include <cstring>

namespace fanfold::base {
namespace {

// The terms' padding is left out of the result, since it need not have been zeros.
void EncodeResult(Compression format, const Tile& tile, TileArray<float>& values, std::byte* out,
                  const TileLoops& loops) {
  std::fill(values.begin() + tile.count, values.begin() + tile.padded_count, 0.0F);
  loops.of(format).encode(tile, values.data(), nullptr, out);
}

}  // namespace

void SumEncoded(Compression format, const EncodedSum& sum, int64_t count,
                std::optional<DType> out_dtype, std::byte* out, const TileLoops& loops) {
  TileArray<double> sums;
  TileArray<float> rounded;
  const auto* sum_bytes = reinterpret_cast<const std::byte*>(sums.data());
  ForEachTile(format, count, [&](const Tile& tile) {
    sums.fill(double{sum.start});
    for (const EncodedTerm& term : sum.terms)
      loops.of(format).accumulate(tile, term.encoded, term.weight, sums.data());
    if (sum.divisor != 1) loops.divide(sum.divisor, tile.count, sums.data());
    if (out_dtype == DType::kFloat64) {
      std::memcpy(out + tile.first * sizeof(double), sum_bytes, tile.count * sizeof(double));
      return;
    }
    loops.of(DType::kFloat64).load(sum_bytes, tile.count, rounded.data());
    if (!out_dtype) return EncodeResult(format, tile, rounded, out, loops);
    std::memcpy(out + tile.first * sizeof(float), rounded.data(), tile.count * sizeof(float));
  });
}

void ExtremeOfEncoded(Compression format, std::span<const EncodedTerm> terms, bool largest,
                      int64_t count, std::byte* out, const TileLoops& loops) {
  TileArray<float> extremes, values;
  ForEachTile(format, count, [&](const Tile& tile) {
    loops.of(format).decode(tile, terms.front().encoded, extremes.data());
    for (const EncodedTerm& term : terms.subspan(1)) {
      loops.of(format).decode(tile, term.encoded, values.data());
      loops.keep_extremes(largest, values.data(), tile.count, extremes.data());
    }
    EncodeResult(format, tile, extremes, out, loops);
  });
}

double SumOfSquares(Compression format, DType dtype, const std::byte* bytes, int64_t count,
                    const TileLoops& loops) {
  if (format == Compression::kNone) {
    if (dtype == DType::kFloat32) return loops.sum_squares(bytes, count);
    format = dtype == DType::kBFloat16 ? Compression::kBFloat16 : Compression::kFloat16;
  }
  double sum = 0;
  TileArray<float> values;
  ForEachTile(format, count, [&](const Tile& tile) {
    loops.of(format).decode(tile, bytes, values.data());
    sum += loops.sum_squares(reinterpret_cast<const std::byte*>(values.data()), tile.count);
  });
  return sum;
}

}  // namespace fanfold::base
