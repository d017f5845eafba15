#include "client/load/sums.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fanfold::load {
namespace {

using base::Compression;

// Values are whole multiples of this, which keeps the sum of 1,024 ranks within float16's range.
constexpr float kUnit = 0x1p-10F;
constexpr int kSteepestSlope = 8;

// The rounding of float32 in the codec, relative to a block's peak.
constexpr double kRounding = 0x1p-21;

// Rank r gives (start + r * slope) units.
struct Line {
  Line(uint32_t element, uint32_t round) {
    const uint32_t hash = (element + round * 40503U) * 2654435761U;
    start = static_cast<int>(hash >> 22);
    slope = static_cast<int>(hash >> 19 & (kSteepestSlope - 1)) + 1;
  }

  float At(int rank) const { return static_cast<float>(start + rank * slope) * kUnit; }
  float Sum(int ranks) const {
    const int sum_of_ranks = ranks * (ranks - 1) / 2;
    return static_cast<float>(ranks * start + sum_of_ranks * slope) * kUnit;
  }

  int start, slope;
};

// The most that an element of the block from `begin` to `end` may be off, in a quantized format.
double BlockBound(size_t begin, size_t end, uint32_t round, int ranks, double largest_code) {
  // Each rank's peak lies on one of these lines: the highest of each slope.
  std::array<int, kSteepestSlope + 1> top_start;
  top_start.fill(INT32_MIN);
  double peak_of_sum = 0;
  for (size_t i = begin; i < end; ++i) {
    const Line line(i, round);
    top_start[line.slope] = std::max(top_start[line.slope], line.start);
    peak_of_sum = std::max<double>(peak_of_sum, line.Sum(ranks));
  }
  double sum_of_peaks = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    int peak = 0;
    for (int slope = 1; slope <= kSteepestSlope; ++slope) {
      peak = std::max(peak, top_start[slope] + rank * slope);
    }
    sum_of_peaks += static_cast<double>(peak) * kUnit;
  }
  const double up = 1.5 * sum_of_peaks / largest_code;
  return up + 0.5 * (peak_of_sum + up) / largest_code + kRounding * sum_of_peaks;
}

// The same for one element of a 16-bit format, whose quantum follows the value. Only a contribution
// of 0, which at most one rank gives, is below the smallest quantum of float16.
double ElementBound(double sum, Compression compression) {
  const double relative_quantum = compression == Compression::kBFloat16 ? 0x1p-7 : 0x1p-10;
  const double smallest_step = compression == Compression::kBFloat16 ? 0 : 0x1p-24;
  const double up = 1.5 * (sum * relative_quantum + smallest_step);
  return up + 0.5 * std::max((sum + up) * relative_quantum, smallest_step) + kRounding * sum;
}

// `bound` maps an element's exact sum to the error that it may have. A NaN is never within that.
template <typename Bound>
bool AllWithin(std::span<const float> values, size_t begin, size_t end, uint32_t round, int ranks,
               Bound bound) {
  size_t right = 0;
  for (size_t i = begin; i < end; ++i) {
    const double sum = Line(i, round).Sum(ranks);
    right += std::abs(values[i] - sum) <= bound(sum) ? 1 : 0;
  }
  return right == end - begin;
}

}  // namespace

void FillContribution(std::span<float> values, uint32_t round, int rank) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = Line(i, round).At(rank);
}

bool IsRightSum(std::span<const float> values, uint32_t round, int ranks, Compression compression) {
  const Compression format = base::CompressionFor(compression, DType::kFloat32, std::ssize(values));
  if (format == Compression::kNone) {
    size_t right = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      right += values[i] == Line(i, round).Sum(ranks) ? 1 : 0;
    }
    return right == values.size();
  }
  if (!base::IsQuantized(format)) {
    return AllWithin(values, 0, values.size(), round, ranks,
                     [&](double sum) { return ElementBound(sum, format); });
  }
  const size_t block = base::BlockElements(format);
  const double largest_code = format == Compression::kInt8 ? 127 : 7;
  for (size_t begin = 0; begin < values.size(); begin += block) {
    const size_t end = std::min(begin + block, values.size());
    const double bound = BlockBound(begin, end, round, ranks, largest_code);
    if (!AllWithin(values, begin, end, round, ranks, [&](double) { return bound; })) return false;
  }
  return true;
}

}  // namespace fanfold::load
