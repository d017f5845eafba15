// Latency percentiles in constant memory.

#ifndef FANFOLD_CLIENT_LOAD_HISTOGRAM_H_
#define FANFOLD_CLIENT_LOAD_HISTOGRAM_H_

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

namespace fanfold::load {

// Each doubling has 128 buckets, so a quantile is within 0.4% of the true one. Results are in
// microseconds, and 0 when there is no sample.
class Histogram {
 public:
  void Add(std::chrono::nanoseconds latency) {
    const auto nanos = static_cast<uint64_t>(std::max<int64_t>(latency.count(), 0));
    const int shift = std::max<int>(std::bit_width(nanos), kBits + 1) - (kBits + 1);
    ++buckets_[(shift << kBits) + (nanos >> shift)];
    ++count_;
    sum_ += static_cast<double>(nanos);
    max_ = std::max(max_, static_cast<double>(nanos));
  }

  int64_t count() const { return count_; }
  double mean_us() const { return count_ == 0 ? 0 : sum_ / count_ / 1000; }
  double max_us() const { return max_ / 1000; }

  // The smallest latency that at least `fraction` of the samples do not exceed.
  double QuantileUs(double fraction) const {
    auto rank = static_cast<int64_t>(std::ceil(fraction * count_));
    int bucket = 0;
    while ((rank -= buckets_[bucket]) > 0) ++bucket;
    const int shift = std::max((bucket >> kBits) - 1, 0);
    return std::min(std::ldexp(bucket - (shift << kBits) + 0.5, shift), max_) / 1000;
  }

 private:
  static constexpr int kBits = 7;

  std::vector<int64_t> buckets_ = std::vector<int64_t>(64 << kBits);
  int64_t count_ = 0;
  double sum_ = 0;
  double max_ = 0;
};

}  // namespace fanfold::load

#endif  // FANFOLD_CLIENT_LOAD_HISTOGRAM_H_
