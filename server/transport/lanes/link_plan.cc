#include "server/transport/lanes/link_plan.h"

#include <algorithm>
#include <cmath>

namespace fanfold::server {
namespace {

constexpr double kHeadroom = 2;
constexpr double kMaxLanes = 16;

// Linux lets one connection's buffers grow to 4 MiB by default, of which about half is in flight.
constexpr double kLaneWindowBytes = 2 << 20;

// Near this rate, one connection fills a thread under TLS, and meets clouds' limits for one flow.
constexpr double kLaneBytesPerSecond = 1e9;

// Each change costs a message, so the window grows only by this factor or more.
constexpr double kSmallestGrowth = 1.25;

}  // namespace

bool LinkPlan::Update(double bytes_per_second, std::chrono::duration<double> round_trip) {
  const double rate = kHeadroom * bytes_per_second;
  const double in_flight = std::min({rate * round_trip.count(), kMaxLanes * 2 * kLaneWindowBytes,
                                     static_cast<double>(limits_.window_bytes)});
  const double for_delay = std::ceil(in_flight / kLaneWindowBytes);
  const double for_rate = std::min<double>(std::ceil(rate / kLaneBytesPerSecond), limits_.threads);
  const auto lanes = static_cast<int>(std::min(std::max(for_delay, for_rate), kMaxLanes));
  const auto window =
      std::min(kMinWindowBytes + static_cast<int64_t>(in_flight), limits_.window_bytes);
  if (lanes <= lanes_ && window < kSmallestGrowth * window_bytes_) return false;
  lanes_ = std::max(lanes_, lanes);
  window_bytes_ = std::max(window_bytes_, window);
  return true;
}

}  // namespace fanfold::server
