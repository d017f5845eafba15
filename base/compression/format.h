// The formats of compressed tensors, and their sizes. compression.proto defines them.

#ifndef FANFOLD_BASE_COMPRESSION_FORMAT_H_
#define FANFOLD_BASE_COMPRESSION_FORMAT_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "fanfold/dtype.h"

namespace fanfold::base {

// The numbers are those of the protocol.
enum class Compression : uint8_t { kNone, kInt8, kInt4, kBFloat16, kFloat16 };

inline constexpr std::array kAllCompressions = {Compression::kInt8, Compression::kInt4,
                                                Compression::kBFloat16, Compression::kFloat16};

constexpr std::string_view CompressionName(Compression format) {
  constexpr std::array<std::string_view, 5> kNames = {"none", "int8", "int4", "bfloat16",
                                                      "float16"};
  return kNames[static_cast<size_t>(format)];
}

// The one of kAllCompressions that has this name.
constexpr std::optional<Compression> ParseCompression(std::string_view name) {
  for (const Compression format : kAllCompressions) {
    if (CompressionName(format) == name) return format;
  }
  return std::nullopt;
}

// Whether the format has blocks of codes with a scale each, and is not a 16-bit float.
constexpr bool IsQuantized(Compression format) {
  return format == Compression::kInt8 || format == Compression::kInt4;
}

inline constexpr int64_t kFewestCompressedElements = 1024;

// How a tensor travels in a round that asks for `format`: in that format, or as kNone. The caller
// leaves out the tensors that are named in Contribution.average.
constexpr Compression CompressionFor(Compression format, DType dtype, int64_t elements) {
  const bool narrows = IsFloat(dtype) && (IsQuantized(format) || ElementBytes(dtype) > 2);
  return narrows && elements >= kFewestCompressedElements ? format : Compression::kNone;
}

// The size of every page of a tensor but its last. A page is encoded and decoded by itself. The
// 16-bit formats count as having pages of this size too.
inline constexpr int64_t kPageBytes = 16384;

// These two are for the quantized formats.
constexpr int64_t BlockElements(Compression format) {
  return format == Compression::kInt8 ? 256 : 64;
}
constexpr int64_t BlockCodeBytes(Compression format) {
  return format == Compression::kInt8 ? 256 : 32;
}

// The rest are for any format but kNone.
constexpr int64_t PageElements(Compression format) {
  if (!IsQuantized(format)) return kPageBytes / 2;
  return (kPageBytes - 4) / (4 + BlockCodeBytes(format)) * BlockElements(format);
}

constexpr int64_t EncodedBytes(Compression format, int64_t elements) {
  if (!IsQuantized(format)) return elements * 2;
  const int64_t rest = elements % PageElements(format);
  const int64_t blocks = (rest + BlockElements(format) - 1) / BlockElements(format);
  return elements / PageElements(format) * kPageBytes +
         (blocks == 0 ? 0 : 4 + blocks * (4 + BlockCodeBytes(format)));
}

// How many elements the whole pages in `bytes` hold, with the zeros that fill the last block.
constexpr int64_t PaddedElements(Compression format, int64_t bytes) {
  if (!IsQuantized(format)) return bytes / 2;
  return bytes / kPageBytes * PageElements(format) +
         bytes % kPageBytes / (4 + BlockCodeBytes(format)) * BlockElements(format);
}

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_COMPRESSION_FORMAT_H_
