// Polling for a message that is about to arrive.

#ifndef FANFOLD_PROTO_WIRE_SPINNER_H_
#define FANFOLD_PROTO_WIRE_SPINNER_H_

#include <algorithm>
#include <chrono>

namespace fanfold::wire {

// Falling asleep and being woken takes a fifth of a loopback round trip, so it pays to poll first.
// Polling fails where messages take longer or the peer needs this core, so each failure doubles the
// number of waits that skip it.
class Spinner {
 public:
  // Calls `poll`, which must not block, until it returns true or the time is up. Returns whether it
  // did.
  template <typename Poll>
  bool Spin(Poll poll) {
    if (to_skip_ > 0) {
      --to_skip_;
      return false;
    }
    if (poll()) return true;
    for (const auto end = Clock::now() + kSpinFor; Clock::now() < end;) {
      if (!poll()) continue;
      penalty_ /= 2;
      return true;
    }
    to_skip_ = penalty_ = std::min(2 * penalty_ + 1, kMostSkipped);
    return false;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::microseconds kSpinFor{120};
  static constexpr int kMostSkipped = 255;

  int penalty_ = 0;
  int to_skip_ = 0;
};

}  // namespace fanfold::wire

#endif  // FANFOLD_PROTO_WIRE_SPINNER_H_
