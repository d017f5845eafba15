// The lanes, the window and the frames that it takes to fill a client's link.

#ifndef FANFOLD_SERVER_TRANSPORT_LANES_LINK_PLAN_H_
#define FANFOLD_SERVER_TRANSPORT_LANES_LINK_PLAN_H_

#include <chrono>
#include <cstdint>

#include "base/stripes.h"

namespace fanfold::server {

// A link that is held back by its window or its lanes shows only the rate that those allow. So the
// plan allows for twice the rate that it has seen, and grows until the link is the limit. Its
// lanes and window never shrink, since a job that pauses between rounds will want the same again.
class LinkPlan {
 public:
  struct Limits {
    int64_t window_bytes = 0;  // The stream's share of the memory.
    int threads = 1;           // The lane threads that the stream may keep busy.
    int64_t frame_bytes = 0;
  };

  explicit LinkPlan(const Limits& limits) : limits_(limits) {}

  // Takes one measurement, and returns whether the plan has grown.
  bool Update(double bytes_per_second, std::chrono::duration<double> round_trip);

  int lanes() const { return lanes_; }
  int64_t window_bytes() const { return window_bytes_; }
  int64_t frame_bytes() const { return frame_bytes_; }

 private:
  // On a link with no delay this keeps the bytes in flight in the processor's cache.
  static constexpr int64_t kMinWindowBytes = 1 << 20;

  const Limits limits_;
  int lanes_ = 1;
  int64_t window_bytes_ = kMinWindowBytes;
  int64_t frame_bytes_ = base::kStripeStepBytes;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_LANES_LINK_PLAN_H_
