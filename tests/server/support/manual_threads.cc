#include "tests/server/support/manual_threads.h"

namespace fanfold::server {

// It goes backwards, since nothing may depend on the order.
absl::Status ManualExecutor::ParallelFor(size_t count,
                                         absl::FunctionRef<absl::Status(size_t)> work) {
  absl::Status first;
  while (count > 0) {
    if (absl::Status status = work(--count); !status.ok()) first = std::move(status);
  }
  return first;
}

void ManualExecutor::Finish() {
  while (RunOne()) {
  }
}

bool ManualExecutor::RunOne() {
  if (posted_.empty()) return false;
  const std::function<void()> work = std::move(posted_.front());
  posted_.pop_front();
  work();
  return true;
}

void ManualTimer::Advance(Clock::duration time) {
  now_ += time;
  if (due_ > now_) return;
  due_ = Clock::time_point::max();
  on_due_();
}

}  // namespace fanfold::server
