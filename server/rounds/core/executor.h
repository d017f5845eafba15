// The threads and the clock that jobs run on. Tests replace both.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_EXECUTOR_H_
#define FANFOLD_SERVER_ROUNDS_CORE_EXECUTOR_H_

#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/metrics/metrics.h"

namespace fanfold::server {

// Thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // For arithmetic, which must not wait for anything but a job's lock.
  virtual void Post(std::function<void()> work) = 0;

  // For work that may wait for the store or for a checkpoint.
  virtual void PostBlocking(std::function<void()> work) = 0;

  // Runs work(0) to work(count - 1) and waits for them. Returns the error of the lowest index that
  // failed, so the status does not depend on the threads.
  virtual absl::Status ParallelFor(size_t count, absl::FunctionRef<absl::Status(size_t)> work) = 0;

  // The most threads that one ParallelFor uses.
  virtual int threads() const { return 1; }

  // Returns once all work has run and has been destroyed, including work that other work posts.
  virtual void Finish() = 0;
};

// Thread-safe.
class Timer {
 public:
  virtual ~Timer() = default;

  // Each is called once. Stop waits for a call of `on_due` that is in progress, and none follows
  // it.
  virtual void Start(std::function<void()> on_due) = 0;
  virtual void Stop() = 0;

  // Has `on_due` called by that time. Only the earliest time is kept, so each call of `on_due` must
  // ask again for the times that are still ahead.
  virtual void WakeBy(Clock::time_point time) = 0;

  virtual Clock::time_point now() const = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_EXECUTOR_H_
