// compression.proto, one element at a time. It shares no code with base/compression.

#ifndef FANFOLD_TESTS_SUPPORT_COMPRESSION_REFERENCE_H_
#define FANFOLD_TESTS_SUPPORT_COMPRESSION_REFERENCE_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "base/compression/format.h"

namespace fanfold::compression_reference {

using base::Compression;
using Bytes = std::vector<std::byte>;
using Floats = std::vector<float>;

template <typename T>
void Append(T value, Bytes& bytes) {
  bytes.resize(bytes.size() + sizeof(T));
  std::memcpy(&bytes[bytes.size() - sizeof(T)], &value, sizeof(T));
}

template <typename T>
T At(std::span<const std::byte> bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

// A 16-bit float, by the number of bits in its fraction.
struct Half {
  int bias() const { return (1 << (14 - fraction)) - 1; }
  int infinity() const { return (2 * bias() + 1) << fraction; }

  uint16_t Round(float x) const {
    if (std::isnan(x)) return infinity() | 1 << (fraction - 1);
    const int sign = std::signbit(x) ? 0x8000 : 0;
    if (std::isinf(x) || x == 0) return sign | (x == 0 ? 0 : infinity());
    const int exponent = std::max(std::ilogb(x), 1 - bias());
    const double units = std::nearbyint(std::ldexp(std::fabs(double{x}), fraction - exponent));
    const int bits = ((exponent + bias() - 1) << fraction) + static_cast<int>(units);
    return sign | std::min(bits, infinity());
  }

  float Value(uint16_t bits) const {
    const int size = bits & 0x7FFF, exponent = std::max(size >> fraction, 1);
    if (size > infinity()) return NAN;
    const auto units = static_cast<float>(size - ((exponent - 1) << fraction));
    const float value =
        size == infinity() ? INFINITY : std::ldexp(units, exponent - bias() - fraction);
    return bits >= 0x8000 ? -value : value;
  }

  int fraction;
};
inline constexpr Half kBFloat16{7}, kFloat16{10};

inline void AppendAs(DType dtype, double value, Bytes& bytes) {
  if (dtype == DType::kFloat64) return Append(value, bytes);
  const auto single = static_cast<float>(value);
  if (dtype == DType::kFloat32) return Append(single, bytes);
  Append((dtype == DType::kFloat16 ? kFloat16 : kBFloat16).Round(single), bytes);
}

inline Bytes Elements(DType dtype, const Floats& values) {
  Bytes bytes;
  for (const float value : values) AppendAs(dtype, value, bytes);
  return bytes;
}

inline double ElementAt(DType dtype, std::span<const std::byte> bytes, size_t i) {
  if (dtype == DType::kFloat64) return At<double>(bytes, 8 * i);
  if (dtype == DType::kFloat32) return At<float>(bytes, 4 * i);
  return (dtype == DType::kFloat16 ? kFloat16 : kBFloat16).Value(At<uint16_t>(bytes, 2 * i));
}

inline Floats AsFloats(DType dtype, std::span<const std::byte> bytes) {
  Floats values(bytes.size() / ElementBytes(dtype));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(ElementAt(dtype, bytes, i));
  return values;
}

// Whether the elements have the same bits, except that any NaN stands for any other.
inline bool SameElements(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b) {
  if (a.size() != b.size()) return false;
  const size_t width = ElementBytes(dtype);
  for (size_t i = 0; i < a.size() / width; ++i) {
    if (std::memcmp(&a[i * width], &b[i * width], width) == 0) continue;
    if (!std::isnan(ElementAt(dtype, a, i)) || !std::isnan(ElementAt(dtype, b, i))) return false;
  }
  return true;
}

struct Blocks {
  explicit Blocks(Compression format)
      : int8(format == Compression::kInt8), size(int8 ? 256 : 64), per_page(int8 ? 63 : 455) {}

  bool int8;
  size_t size, per_page;
};

// Appends one block's scale and codes.
inline void Quantize(Blocks blocks, const float* x, const float* r, Bytes& scales, Bytes& packed) {
  const float largest = blocks.int8 ? 127 : 7;
  float peak = 0;
  for (size_t i = 0; i < blocks.size; ++i) peak = std::max(peak, std::fabs(x[i]));
  float scale = std::min(peak, std::bit_cast<float>(0x7F7FFFFE)) / largest;
  if (scale < std::numeric_limits<float>::min()) scale = 0;
  if (!std::all_of(x, x + blocks.size, [](float value) { return std::isfinite(value); }))
    scale = std::bit_cast<float>(0x7FC00000);
  Append(scale, scales);
  std::vector<int> codes(blocks.size);
  for (size_t i = 0; i < blocks.size && scale > 0; ++i) {
    const float rounded = std::nearbyint((x[i] + std::clamp(r[i], -scale, scale)) / scale);
    codes[i] = static_cast<int>(std::clamp(rounded, -largest, largest));
  }
  for (size_t i = 0; i < (blocks.int8 ? 256 : 32); ++i)
    Append<uint8_t>(blocks.int8 ? codes[i] : (codes[i] & 15) + 16 * (codes[i + 32] & 15), packed);
}

// An empty `r` stands for zeros.
inline Bytes Encode(Compression format, Floats x, Floats r = {}) {
  Bytes encoded;
  r.resize(x.size());
  if (format == Compression::kBFloat16 || format == Compression::kFloat16) {
    const bool brain = format == Compression::kBFloat16;
    for (size_t i = 0; i < x.size(); ++i) {
      const float size = std::fabs(x[i]);
      const float quantum = brain ? size / 128 : std::max(size / 1024, 0x1p-24F);
      const float fed =
          r[i] == 0 || quantum == 0 ? x[i] : x[i] + std::clamp(r[i], -quantum, quantum);
      const auto& narrow = brain ? kBFloat16 : kFloat16;
      const bool overflows = narrow.Round(std::fabs(fed)) == narrow.Round(INFINITY);
      Append(narrow.Round(overflows ? x[i] : fed), encoded);
    }
    return encoded;
  }
  const Blocks blocks(format);
  while (x.size() % blocks.size != 0) x.push_back(0);
  r.resize(x.size());
  for (size_t i = 0; i < x.size();) {
    Bytes codes;
    for (size_t b = 0; b < blocks.per_page && i < x.size(); ++b, i += blocks.size)
      Quantize(blocks, &x[i], &r[i], encoded, codes);
    Append(uint32_t{0}, encoded);
    encoded.insert(encoded.end(), codes.begin(), codes.end());
  }
  return encoded;
}

inline Floats Decode(Compression format, std::span<const std::byte> encoded, size_t count) {
  if (format == Compression::kBFloat16) return AsFloats(DType::kBFloat16, encoded);
  if (format == Compression::kFloat16) return AsFloats(DType::kFloat16, encoded);
  const Blocks blocks(format);
  const size_t total = (count + blocks.size - 1) / blocks.size;
  Floats values(count);
  for (size_t i = 0; i < count; ++i) {
    const size_t page = i / blocks.size / blocks.per_page, j = i % blocks.size;
    const size_t block = i / blocks.size % blocks.per_page;
    const size_t codes =
        page * 16384 + 4 * std::min(blocks.per_page, total - page * blocks.per_page) + 4;
    int code = At<uint8_t>(encoded, codes + (blocks.int8 ? 256 * block + j : 32 * block + j % 32));
    if (!blocks.int8) code = j < 32 ? code % 16 : code / 16;
    if (const int range = blocks.int8 ? 256 : 16; code >= range / 2) code -= range;
    values[i] = static_cast<float>(code) * At<float>(encoded, page * 16384 + 4 * block);
  }
  return values;
}

inline Floats NextRemainder(Compression format, const Floats& x, Floats r) {
  const Floats values = Decode(format, Encode(format, x, r), x.size());
  r.resize(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isfinite(values[i])) r[i] += x[i] - values[i];
  }
  return r;
}

}  // namespace fanfold::compression_reference

#endif  // FANFOLD_TESTS_SUPPORT_COMPRESSION_REFERENCE_H_
