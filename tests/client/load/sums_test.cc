#include "client/load/sums.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace fanfold::load {
namespace {

using base::Compression;

constexpr int kRanks = 5;
constexpr uint32_t kRound = 7;
constexpr size_t kElement = 1000;

// The exact sum, and the error that compression.proto allows at kElement.
std::pair<std::vector<float>, double> SumAndBound(Compression format) {
  const auto step = [&](const std::vector<float>& x, double excess) {
    if (format == Compression::kBFloat16) return (x[kElement] + excess) / 128;
    if (format == Compression::kFloat16) return (x[kElement] + excess) / 1024;
    const size_t block = format == Compression::kInt8 ? 256 : 64;
    const auto first = x.begin() + kElement / block * block;
    return (*std::max_element(first, first + block) + excess) / (block == 256 ? 127 : 7);
  };
  std::vector<float> sum(2000), x(2000);
  double up = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    FillContribution(x, kRound, rank);
    for (size_t i = 0; i < x.size(); ++i) sum[i] += x[i];
    up += 1.5 * step(x, 0);
  }
  return {sum, up + 0.5 * step(sum, up)};
}

TEST(Sums, ACompressedSumMayBeOffByItsFormatsBoundAndNoMore) {
  for (const Compression format : base::kAllCompressions) {
    const auto [exact, bound] = SumAndBound(format);
    for (const double share : {-1.01, -0.99, 0.99, 1.01, double{NAN}}) {
      std::vector<float> sum = exact;
      sum[kElement] += share * bound;
      EXPECT_EQ(IsRightSum(sum, kRound, kRanks, format), std::abs(share) < 1)
          << base::CompressionName(format) << " " << share;
    }
    EXPECT_FALSE(IsRightSum(exact, kRound + 1, kRanks, format));
  }
}

TEST(Sums, ASumThatIsNotEncodedMustBeExact) {
  std::vector<float> sum = SumAndBound(Compression::kInt8).first;
  EXPECT_TRUE(IsRightSum(sum, kRound, kRanks, Compression::kNone));
  sum[kElement] = std::nextafter(sum[kElement], 0.0F);
  EXPECT_FALSE(IsRightSum(sum, kRound, kRanks, Compression::kNone));
  EXPECT_FALSE(IsRightSum(std::span(sum).first(1023), kRound, kRanks, Compression::kInt4));
}

}  // namespace
}  // namespace fanfold::load
