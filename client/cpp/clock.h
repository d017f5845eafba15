// The clock of all deadlines.

#ifndef FANFOLD_CLIENT_CPP_CLOCK_H_
#define FANFOLD_CLIENT_CPP_CLOCK_H_

#include <chrono>
#include <optional>

namespace fanfold::internal {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point kNever = Clock::time_point::max();

// A timeout of years counts as none, which keeps the sum from overflowing.
inline Clock::time_point DeadlineAfter(std::optional<std::chrono::nanoseconds> timeout) {
  return timeout && *timeout < std::chrono::years(10) ? Clock::now() + *timeout : kNever;
}

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CLOCK_H_
