// The clock of all deadlines.

#ifndef FANFOLD_CLIENT_CPP_CLOCK_H_
#define FANFOLD_CLIENT_CPP_CLOCK_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

namespace fanfold::internal {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point kNever = Clock::time_point::max();

// A timeout of years counts as none, which keeps the sum from overflowing.
inline Clock::time_point DeadlineAfter(std::chrono::nanoseconds timeout, Clock::time_point start) {
  return start != kNever && timeout < std::chrono::years(10) ? start + timeout : kNever;
}

inline Clock::time_point DeadlineAfter(std::optional<std::chrono::nanoseconds> timeout) {
  return timeout ? DeadlineAfter(*timeout, Clock::now()) : kNever;
}

// A deadline as the protocol's `timeout_micros`, where 0 is none.
inline int64_t MicrosUntil(Clock::time_point deadline) {
  if (deadline == kNever) return 0;
  const auto left = std::chrono::ceil<std::chrono::microseconds>(deadline - Clock::now());
  return std::max<int64_t>(left.count(), 1);
}

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CLOCK_H_
