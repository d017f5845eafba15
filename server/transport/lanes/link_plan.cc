#include "server/transport/lanes/link_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fanfold::server {
namespace {

constexpr double kHeadroom = 2;
constexpr double kMaxLanes = 16;

// A link is taken to have 1 Gbit/s until it shows more.
constexpr double kAssumedBytesPerSecond = 125e6;

// A round takes its frames in order, and a lane that is starting or has lost a packet holds one
// back for several round trips. The window is this many times what is in flight, so the others go
// on.
constexpr double kWindowSlack = 4;

// Linux lets one connection's buffers grow to 4 MiB by default, of which about half is in flight.
constexpr double kLaneWindowBytes = 2 << 20;

// Near this rate, one connection fills a thread under TLS, and meets clouds' limits for one flow.
constexpr double kLaneBytesPerSecond = 1e9;

// A frame is at most this long at the planned rate. Large frames cost less CPU time. On a long
// link, small ones spread a round's first bytes over all lanes, which gets those through TCP's slow
// start sooner.
constexpr double kFrameSeconds = 1e-3, kLongLinkFrameSeconds = 0.5e-3;

// Each change costs a message, so the window grows only by this factor or more.
constexpr double kSmallestGrowth = 1.25;

}  // namespace

bool LinkPlan::Update(double bytes_per_second, std::chrono::duration<double> round_trip) {
  const double rate = std::max(kHeadroom * bytes_per_second, kAssumedBytesPerSecond);
  const double in_flight = std::min({rate * round_trip.count(), kMaxLanes * 2 * kLaneWindowBytes,
                                     static_cast<double>(limits_.window_bytes)});
  // Each time that lanes are added, their slow start holds up the round. So their number doubles.
  const double for_delay =
      std::bit_ceil(static_cast<unsigned>(std::ceil(in_flight / kLaneWindowBytes)));
  const double for_rate = std::min<double>(std::ceil(rate / kLaneBytesPerSecond), limits_.threads);
  const auto lanes = static_cast<int>(std::min(std::max(for_delay, for_rate), kMaxLanes));
  const double wanted = std::max(kMinWindowBytes + in_flight, kWindowSlack * in_flight);
  const auto window = std::min(static_cast<int64_t>(wanted), limits_.window_bytes);
  const double wanted_frame = for_delay > 1
                                  ? rate * kLongLinkFrameSeconds
                                  : std::max<double>(rate * kFrameSeconds, base::kStripeStepBytes);
  const auto frame = static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(std::min<double>(wanted_frame, limits_.frame_bytes))));
  if (lanes <= lanes_ && window < kSmallestGrowth * window_bytes_ && frame <= frame_bytes_)
    return false;
  lanes_ = std::max(lanes_, lanes);
  window_bytes_ = std::max(window_bytes_, window);
  frame_bytes_ = frame;
  return true;
}

}  // namespace fanfold::server
