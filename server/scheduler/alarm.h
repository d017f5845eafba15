// A time to wake at, which any thread may bring forward.

#ifndef FANFOLD_SERVER_SCHEDULER_ALARM_H_
#define FANFOLD_SERVER_SCHEDULER_ALARM_H_

#include "absl/synchronization/mutex.h"
#include "server/metrics/metrics.h"

namespace fanfold::server {

// Thread-safe.
class Alarm {
 public:
  // Has Wait return at that time or sooner.
  void Set(Clock::time_point time) {
    absl::MutexLock lock(&mutex_);
    if (time >= due_) return;
    due_ = time;
    changed_.Signal();
  }

  // Returns at the earliest time that was set, and at least every second. So setting a distant
  // time, as each contribution to a round does, wakes no thread.
  void Wait() {
    absl::MutexLock lock(&mutex_);
    while (Clock::now() < due_)
      changed_.WaitWithTimeout(&mutex_, absl::FromChrono(due_ - Clock::now()));
    due_ = Clock::now() + std::chrono::seconds(1);
  }

 private:
  absl::Mutex mutex_;
  Clock::time_point due_ ABSL_GUARDED_BY(mutex_);
  absl::CondVar changed_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_ALARM_H_
