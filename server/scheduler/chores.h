// Threads for work too slow for a gRPC thread and not fit for the device: compiling, and long
// copies.

#ifndef FANFOLD_SERVER_SCHEDULER_CHORES_H_
#define FANFOLD_SERVER_SCHEDULER_CHORES_H_

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace fanfold::server {

// Destroying it finishes the chores that were posted.
class Chores {
 public:
  explicit Chores(int threads) {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        while (const std::function<void()> chore = Take()) chore();
      });
    }
  }

  ~Chores() {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Post(std::function<void()> chore) {
    absl::MutexLock lock(&mutex_);
    chores_.push_back(std::move(chore));
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !chores_.empty(); }

  std::function<void()> Take() {
    absl::MutexLock lock(&mutex_, absl::Condition(this, &Chores::HasNews));
    if (chores_.empty()) return nullptr;
    std::function<void()> chore = std::move(chores_.front());
    chores_.pop_front();
    return chore;
  }

  absl::Mutex mutex_;
  std::deque<std::function<void()>> chores_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_CHORES_H_
