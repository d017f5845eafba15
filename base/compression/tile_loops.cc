// Plain loops that the compiler vectorizes, so that the client library needs no SIMD package.

#include "base/compression/tile_loops.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/float16.h"

namespace fanfold::base {
namespace {

constexpr int32_t kInfinityBits = 0x7F800000;
constexpr int32_t kLargestPeakBits = 0x7F7FFFFE;
constexpr uint32_t kNanBits = 0x7FC00000;

template <typename T>
T Read(const std::byte* bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Write(T value, std::byte* bytes, int64_t index) {
  std::memcpy(bytes + index * sizeof(T), &value, sizeof(T));
}

// Reads an element as the type that it computes in: double for a double, and otherwise float.
template <typename T>
[[gnu::always_inline]] inline auto ReadWide(const std::byte* bytes, int64_t index) {
  if constexpr (std::is_floating_point_v<T>) {
    return Read<T>(bytes, index);
  } else {
    return T{Read<uint16_t>(bytes, index)}.ToFloat();
  }
}

template <typename T, typename Wide>
[[gnu::always_inline]] inline void WriteRounded(Wide value, std::byte* bytes, int64_t index) {
  if constexpr (std::is_floating_point_v<T>) {
    Write<T>(value, bytes, index);
  } else {
    Write(T::From(value).bits, bytes, index);
  }
}

// The bits of |value|. They sort as the floats do, with every NaN above infinity.
int32_t MagnitudeBits(float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; }

float Clamp(float value, float limit) {
  const float raised = value > -limit ? value : -limit;
  return raised < limit ? raised : limit;
}

template <Compression kFormat>
struct Quantized {
  static constexpr int64_t kBlock = BlockElements(kFormat), kCodeBytes = BlockCodeBytes(kFormat);
  static constexpr float kLargestCode = kFormat == Compression::kInt8 ? 127 : 7;

  [[gnu::always_inline]] static float Scale(const float* block) {
    int32_t peak = 0;
    for (int64_t i = 0; i < kBlock; ++i) peak = std::max(peak, MagnitudeBits(block[i]));
    if (peak >= kInfinityBits) return std::bit_cast<float>(kNanBits);
    const float scale = std::bit_cast<float>(std::min(peak, kLargestPeakBits)) / kLargestCode;
    return scale < std::numeric_limits<float>::min() ? 0 : scale;
  }

  // `quotient(i)` is the block's element i over its scale, within the range of the codes.
  template <typename Quotient>
  [[gnu::always_inline]] static void WriteCodes(Quotient quotient, std::byte* __restrict codes) {
    // Adding 1.5 * 2^23 rounds to nearest even, and leaves two's complement in the low bits.
    const auto code = [&](int64_t i) { return std::bit_cast<uint32_t>(quotient(i) + 0x1.8p23F); };
    for (int64_t i = 0; i < kCodeBytes; ++i) {
      if constexpr (kFormat == Compression::kInt8) {
        codes[i] = static_cast<std::byte>(code(i));
      } else {
        codes[i] = static_cast<std::byte>((code(i) & 15) | code(i + kCodeBytes) << 4);
      }
    }
  }

  [[gnu::always_inline]] static void Encode(const Tile& tile, const float* __restrict values,
                                            const float* __restrict remainder,
                                            std::byte* __restrict encoded) {
    const int64_t blocks = tile.padded_count / kBlock;
    std::byte* const scales = encoded + tile.scales;
    std::byte* codes = encoded + tile.codes;
    // The first tile of a page writes the zeros between its scales and its codes.
    if (tile.scales % kPageBytes == 0) Write(0.0F, codes - sizeof(float), 0);
    for (int64_t b = 0; b < blocks; ++b) Write(Scale(values + b * kBlock), scales, b);
    for (int64_t b = 0; b < blocks; ++b, codes += kCodeBytes) {
      const auto scale = Read<float>(scales, b);
      const float* const x = values + b * kBlock;
      if (!(scale > 0)) {
        std::memset(codes, 0, kCodeBytes);
      } else if (remainder == nullptr) {
        WriteCodes([=](int64_t i) { return x[i] / scale; }, codes);
      } else {
        const float* const r = remainder + b * kBlock;
        WriteCodes(
            [=](int64_t i) { return Clamp((x[i] + Clamp(r[i], scale)) / scale, kLargestCode); },
            codes);
      }
    }
  }

  // Calls use(index, value) for each element of the tile.
  template <typename Use>
  [[gnu::always_inline]] static void ForEachValue(const Tile& tile, const std::byte* encoded,
                                                  Use use) {
    const int64_t blocks = tile.padded_count / kBlock;
    const std::byte* const scales = encoded + tile.scales;
    const std::byte* codes = encoded + tile.codes;
    for (int64_t b = 0; b < blocks; ++b, codes += kCodeBytes) {
      const auto scale = Read<float>(scales, b);
      for (int64_t i = 0; i < kCodeBytes; ++i) {
        const auto byte = int32_t{Read<int8_t>(codes, i)};
        if constexpr (kFormat == Compression::kInt8) {
          use(b * kBlock + i, static_cast<float>(byte) * scale);
        } else {
          use(b * kBlock + i, static_cast<float>(byte << 28 >> 28) * scale);
          use(b * kBlock + i + kCodeBytes, static_cast<float>(byte >> 4) * scale);
        }
      }
    }
  }
};

// T is BFloat16 or Float16.
template <typename T>
struct Narrowed {
  // The least magnitude that rounds to infinity.
  static constexpr float kOverflow = std::is_same_v<T, BFloat16> ? 0x1.FFp127F : 65520;

  static float Quantum(float x) {
    if constexpr (std::is_same_v<T, BFloat16>) return std::fabs(x) * 0x1p-7F;
    const float quantum = std::fabs(x) * 0x1p-10F;
    return quantum > 0x1p-24F ? quantum : 0x1p-24F;
  }

  static float OneNan(float x) { return std::isnan(x) ? std::bit_cast<float>(kNanBits) : x; }

  [[gnu::always_inline]] static void Encode(const Tile& tile, const float* __restrict values,
                                            const float* __restrict remainder,
                                            std::byte* __restrict encoded) {
    std::byte* const codes = encoded + tile.codes;
    const int64_t count = tile.count;
    if (remainder == nullptr) {
      for (int64_t i = 0; i < count; ++i) WriteRounded<T>(OneNan(values[i]), codes, i);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      const float x = values[i], fed = Clamp(remainder[i], Quantum(x));
      const float sum = fed == 0 ? x : x + fed;
      WriteRounded<T>(OneNan(std::fabs(sum) < kOverflow ? sum : x), codes, i);
    }
  }

  template <typename Use>
  [[gnu::always_inline]] static void ForEachValue(const Tile& tile, const std::byte* encoded,
                                                  Use use) {
    const std::byte* const codes = encoded + tile.codes;
    for (int64_t i = 0, count = tile.count; i < count; ++i) use(i, ReadWide<T>(codes, i));
  }
};

template <typename Format>
void DecodeTile(const Tile& tile, const std::byte* __restrict encoded, float* __restrict values) {
  Format::ForEachValue(tile, encoded, [=](int64_t i, float value) { values[i] = value; });
}

template <typename Format>
void AccumulateTile(const Tile& tile, const std::byte* __restrict encoded, double weight,
                    double* __restrict sums) {
  Format::ForEachValue(tile, encoded, [=](int64_t i, float value) { sums[i] += value * weight; });
}

template <typename T>
void LoadElements(const std::byte* __restrict elements, int64_t count, float* __restrict values) {
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(ReadWide<T>(elements, i));
}

template <typename T>
void StoreElements(const float* __restrict values, int64_t count, std::byte* __restrict elements) {
  for (int64_t i = 0; i < count; ++i) WriteRounded<T>(values[i], elements, i);
}

template <typename T>
void AddToElements(const float* __restrict values, int64_t count, std::byte* __restrict elements) {
  for (int64_t i = 0; i < count; ++i)
    WriteRounded<T>(ReadWide<T>(elements, i) + values[i], elements, i);
}

void CarryError(const float* __restrict values, const float* __restrict decoded, int64_t count,
                float* __restrict remainder) {
  for (int64_t i = 0; i < count; ++i) {
    const float before = remainder[i], after = before + (values[i] - decoded[i]);
    remainder[i] = MagnitudeBits(decoded[i]) < kInfinityBits ? after : before;
  }
}

void DivideSums(double divisor, int64_t count, double* sums) {
  // The reciprocal of a power of two is exact, and multiplying takes a fraction of the time.
  int exponent;
  if (const double reciprocal = 1 / divisor;
      std::frexp(divisor, &exponent) == 0.5 && std::isfinite(reciprocal)) {
    for (int64_t i = 0; i < count; ++i) sums[i] *= reciprocal;
  } else {
    for (int64_t i = 0; i < count; ++i) sums[i] /= divisor;
  }
}

void KeepExtremes(bool largest, const float* __restrict values, int64_t count,
                  float* __restrict extremes) {
  for (int64_t i = 0; i < count; ++i) {
    const float kept = extremes[i], next = values[i];
    const float extreme = largest ? (kept > next ? kept : next) : (kept < next ? kept : next);
    extremes[i] = std::isnan(kept) ? kept : extreme;
  }
}

double SumSquares(const std::byte* values, int64_t count) {
  constexpr int64_t kLanes = 32;
  std::array<double, kLanes> sums{};
  const auto add = [&](int64_t first, int64_t lane) {
    const double value = Read<float>(values, first + lane);
    sums[lane] += value * value;
  };
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) add(first, lane);
  }
  for (int64_t lane = 0; first + lane < count; ++lane) add(first, lane);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// An instruction set's Run compiles kLoop, and all that it calls, for that set.
struct Baseline {
  static constexpr const char* kName = "baseline";

  template <auto kLoop, typename... Arguments>
  [[gnu::flatten]] static auto Run(Arguments... arguments) {
    return kLoop(arguments...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr const char* kName = "avx2";

  template <auto kLoop, typename... Arguments>
  [[gnu::flatten, gnu::target("avx2")]] static auto Run(Arguments... arguments) {
    return kLoop(arguments...);
  }
};
#endif

template <typename Set, typename Format>
constexpr TileLoops::ForFormat kFormatLoops = {Set::template Run<Format::Encode>,
                                               Set::template Run<DecodeTile<Format>>,
                                               Set::template Run<AccumulateTile<Format>>};

template <typename Set, typename T>
constexpr TileLoops::ForDType kDTypeLoops = {Set::template Run<LoadElements<T>>,
                                             Set::template Run<StoreElements<T>>,
                                             Set::template Run<AddToElements<T>>};

template <typename Set>
constexpr TileLoops kLoops = {
    Set::kName,
    {kFormatLoops<Set, Quantized<Compression::kInt8>>,
     kFormatLoops<Set, Quantized<Compression::kInt4>>, kFormatLoops<Set, Narrowed<BFloat16>>,
     kFormatLoops<Set, Narrowed<Float16>>},
    {kDTypeLoops<Set, float>, kDTypeLoops<Set, double>, kDTypeLoops<Set, Float16>,
     kDTypeLoops<Set, BFloat16>},
    Set::template Run<CarryError>,
    Set::template Run<DivideSums>,
    Set::template Run<KeepExtremes>,
    Set::template Run<SumSquares>};

}  // namespace

std::span<const TileLoops> SupportedTileLoops() {
#ifdef __x86_64__
  static constexpr std::array kSets = {kLoops<Baseline>, kLoops<Avx2>};
  return std::span(kSets).first(__builtin_cpu_supports("avx2") ? 2 : 1);
#else
  return {&kLoops<Baseline>, 1};
#endif
}

}  // namespace fanfold::base
