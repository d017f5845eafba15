// An executor and a timer for jobs, which do nothing until a test tells them to.

#ifndef FANFOLD_TESTS_SERVER_SUPPORT_MANUAL_THREADS_H_
#define FANFOLD_TESTS_SERVER_SUPPORT_MANUAL_THREADS_H_

#include <deque>

#include "server/rounds/core/executor.h"

namespace fanfold::server {

// Not thread-safe.
class ManualExecutor final : public Executor {
 public:
  void Post(std::function<void()> work) override { posted_.push_back(std::move(work)); }
  void PostBlocking(std::function<void()> work) override { Post(std::move(work)); }

  absl::Status ParallelFor(size_t count, absl::FunctionRef<absl::Status(size_t)> work) override;
  void Finish() override;

  // Runs the oldest work that was posted, and returns whether there was any.
  bool RunOne();

 private:
  std::deque<std::function<void()>> posted_;
};

// Not thread-safe. It calls back only at times that WakeBy has asked for.
class ManualTimer final : public Timer {
 public:
  void Start(std::function<void()> on_due) override { on_due_ = std::move(on_due); }
  void Stop() override { on_due_ = nullptr; }
  void WakeBy(Clock::time_point time) override { due_ = std::min(due_, time); }
  Clock::time_point now() const override { return now_; }

  void Advance(Clock::duration time);

 private:
  std::function<void()> on_due_;
  Clock::time_point now_{std::chrono::hours(1)};
  Clock::time_point due_ = Clock::time_point::max();
};

}  // namespace fanfold::server

#endif  // FANFOLD_TESTS_SERVER_SUPPORT_MANUAL_THREADS_H_
