// The pauses between attempts to reach a server.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_BACKOFF_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_BACKOFF_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <random>

#include "client/cpp/clock.h"

namespace fanfold::internal {

// Between the attempts of a call, or of a strict job's join, within ClientOptions::retry_window.
inline constexpr auto kRetryPause = std::chrono::milliseconds(50);

// Pauses that double up to a limit. Each is scaled by a random factor from 0.5 to 1, so that the
// workers of a job do not all dial a restarting server at the same moment.
class Backoff {
 public:
  static constexpr Clock::duration kFirstPause = std::chrono::milliseconds(20);
  static constexpr Clock::duration kLongestPause = std::chrono::seconds(1);

  explicit Backoff(uint64_t seed) : random_(seed) {}

  Clock::duration Next() {
    std::uniform_int_distribution<Clock::rep> ticks(pause_.count() / 2, pause_.count());
    pause_ = std::min(2 * pause_, kLongestPause);
    return Clock::duration(ticks(random_));
  }

  void Reset() { pause_ = kFirstPause; }

 private:
  std::mt19937_64 random_;
  Clock::duration pause_ = kFirstPause;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_BACKOFF_H_
