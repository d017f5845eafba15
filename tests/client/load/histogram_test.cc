#include "client/load/histogram.h"

#include <gtest/gtest.h>

#include <random>

namespace fanfold::load {
namespace {

TEST(Histogram, QuantilesAreCloseToThoseOfTheSortedSamples) {
  std::mt19937 random(1);
  std::lognormal_distribution<double> latency(13, 2);
  Histogram histogram;
  std::vector<int64_t> nanos(20'000);
  for (int64_t& sample : nanos) {
    sample = 200 + static_cast<int64_t>(latency(random));
    histogram.Add(std::chrono::nanoseconds(sample));
  }
  std::ranges::sort(nanos);
  for (const int rank : {1, 200, 10'000, 19'800, 19'980, 20'000}) {
    const double exact = nanos[rank - 1] / 1000.0;
    EXPECT_NEAR(histogram.QuantileUs((rank - 0.5) / 20'000), exact, 0.004 * exact) << rank;
  }
  EXPECT_EQ(histogram.max_us(), nanos.back() / 1000.0);
}

TEST(Histogram, TakesNoSamplesAndTheLongestOnes) {
  Histogram histogram;
  EXPECT_EQ(histogram.QuantileUs(0.5), 0);
  histogram.Add(std::chrono::nanoseconds::max());
  EXPECT_NEAR(histogram.QuantileUs(0.5), 0x1p63 / 1000, 0x1p55 / 1000);
}

}  // namespace
}  // namespace fanfold::load
