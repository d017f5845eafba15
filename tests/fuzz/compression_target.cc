// Any bytes decode, sum and encode as the scalar reference says, on every instruction set.
//
// An input is a byte for the format and the dtype, two for the number of elements, and a pattern
// that is repeated to fill the tensors.

#include "base/compression/codec.h"
#include "base/compression/reduce.h"
#include "tests/fuzz/target.h"
#include "tests/support/compression_reference.h"

namespace fanfold::fuzz {
namespace {

namespace expected = compression_reference;

constexpr size_t kCompressionHeaderBytes = 3;

expected::Bytes Repeated(std::string_view pattern, int64_t size) {
  expected::Bytes bytes(size);
  for (int64_t i = 0; i < size; ++i) bytes[i] = static_cast<std::byte>(pattern[i % pattern.size()]);
  return bytes;
}

void CheckDecoders(base::Compression format, DType dtype, const expected::Bytes& encoded,
                   int64_t count) {
  const expected::Floats values = expected::Decode(format, encoded, count);
  const int64_t finite =
      std::ranges::find_if_not(values, [](float x) { return std::isfinite(x); }) - values.begin();
  Require(base::FindNotFinite(format, encoded.data(), count).value_or(count) == finite,
          "the first value that is not finite is found");
  const expected::Bytes elements = expected::Elements(dtype, values);
  const expected::Bytes again = expected::Encode(format, values);
  const std::array<base::EncodedTerm, 2> terms = {{{encoded.data(), 1}, {encoded.data(), 3}}};
  for (const base::TileLoops& loops : base::SupportedTileLoops()) {
    expected::Bytes decoded(elements.size()), reduced(encoded.size());
    base::Decode(format, encoded.data(), count, dtype, decoded.data(), loops);
    Require(expected::SameElements(dtype, decoded, elements), "the values are the reference's");
    base::SumEncoded(format, {terms, -0.0, 4}, count, std::nullopt, reduced.data(), loops);
    Require(reduced == again, "the mean of equal terms is their values, encoded");
    base::ExtremeOfEncoded(format, terms, true, count, reduced.data(), loops);
    Require(reduced == again, "the largest of equal terms is their values, encoded");
  }
}

void CheckEncoder(base::Compression format, DType dtype, const expected::Bytes& elements,
                  int64_t count) {
  const expected::Floats x = expected::AsFloats(dtype, elements);
  expected::Floats remainder(x.rbegin(), x.rend());
  for (float& r : remainder) r = std::isfinite(r) ? r : 0;
  const expected::Bytes wanted = expected::Encode(format, x, remainder);
  const expected::Floats wanted_next = expected::NextRemainder(format, x, remainder);
  for (const base::TileLoops& loops : base::SupportedTileLoops()) {
    expected::Bytes encoded(base::EncodedBytes(format, count));
    expected::Floats next(count);
    base::Encode(format, dtype, elements.data(), count, encoded.data(),
                 {remainder.data(), next.data()}, loops);
    Require(encoded == wanted && next == wanted_next, "the encoding is the reference's");
  }
}

bool RunCompression(std::string_view input) {
  if (input.size() <= kCompressionHeaderBytes) return false;
  const auto byte = [&](size_t i) { return static_cast<uint8_t>(input[i]); };
  const base::Compression format = base::kAllCompressions[byte(0) % 4];
  const DType dtype = kAllDTypes[byte(0) / 4 % 4];
  // Few inputs pass the end of a page, since the reference is slow.
  const int64_t count =
      (byte(1) + 256 * byte(2)) % 1200 + (byte(0) >= 240 ? base::PageElements(format) - 300 : 0);
  const std::string_view pattern = input.substr(kCompressionHeaderBytes);
  CheckDecoders(format, dtype, Repeated(pattern, base::EncodedBytes(format, count)), count);
  CheckEncoder(format, dtype, Repeated(pattern, count * ElementBytes(dtype)), count);
  return true;
}

std::vector<std::string> CompressionSeeds() {
  const expected::Floats floats = {1, -0.0F, 3.5F, 3e38F, 1e-40F, -65520, INFINITY, NAN};
  std::vector<std::string> seeds;
  for (const int first : {0, 1, 2, 3, 4, 7, 9, 10, 12, 15, 240, 241, 242}) {
    for (const size_t used : {size_t{3}, floats.size()}) {
      seeds.push_back({static_cast<char>(first), 1, 4});
      seeds.back().append(reinterpret_cast<const char*>(floats.data()), used * sizeof(float));
    }
  }
  return seeds;
}

void MutateCompression(std::string& input, std::string_view /*other*/, Dice& dice) {
  dice.Scramble(input);
}

}  // namespace

const Target kCompressionTarget = {"compression", RunCompression, CompressionSeeds,
                                   MutateCompression};

}  // namespace fanfold::fuzz
