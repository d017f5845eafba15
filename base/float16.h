// The two 16-bit float formats. Narrowing rounds once, to nearest even, and keeps NaN and infinity.
// The bodies have no branches that a compiler cannot turn into selects, so loops over them
// vectorize.

#ifndef FANFOLD_BASE_FLOAT16_H_
#define FANFOLD_BASE_FLOAT16_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace fanfold::base {

// Narrows toward zero, and sets the last bit if anything was lost. Rounding that to 16 bits gives
// what rounding `value` itself would, where two roundings to nearest can be off by one.
inline float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const double back = nearest;
  uint32_t bits = std::bit_cast<uint32_t>(nearest);
  bits -= std::fabs(back) > std::fabs(value) ? 1 : 0;
  bits |= back != value ? 1 : 0;
  return std::bit_cast<float>(bits);
}

struct BFloat16 {
  static BFloat16 From(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    return {static_cast<uint16_t>((value != value ? wide | 0x400000 : rounded) >> 16)};
  }
  static BFloat16 From(double value) { return From(RoundToOdd(value)); }
  float ToFloat() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  static Float16 From(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const auto size = static_cast<int32_t>(wide & 0x7FFFFFFF);
    // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the sum's mantissa.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(value) + 0.5F) - 0x3F000000;
    const uint32_t normal = (size - 0x38000000U + 0xFFF + ((size >> 13) & 1)) >> 13;
    const uint32_t special = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    const uint32_t finite = size < 0x38800000 ? subnormal : normal;
    return {static_cast<uint16_t>((size >= 0x47800000 ? special : finite) | (wide >> 16 & 0x8000))};
  }
  static Float16 From(double value) { return From(RoundToOdd(value)); }
  float ToFloat() const {
    const int32_t size = bits & 0x7FFF;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F);
    const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 0x70000000 : 0x38000000);
    return std::bit_cast<float>((size < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
  }

  uint16_t bits;
};

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_FLOAT16_H_
