// Threads for work that blocks or runs too long for a gRPC poller, such as copies and compiles.

#ifndef FANFOLD_SERVER_SCHEDULER_THREAD_POOL_H_
#define FANFOLD_SERVER_SCHEDULER_THREAD_POOL_H_

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace fanfold::server {

// Thread-safe. Tasks start in the order in which they were posted, and the destructor finishes all.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        while (const std::function<void()> task = Take()) task();
      });
    }
  }

  ~ThreadPool() {
    absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Post(std::function<void()> task) {
    absl::MutexLock lock(&mutex_);
    tasks_.push_back(std::move(task));
  }

  // Runs the oldest task on this thread, and returns whether there was one. It lets a test drive a
  // pool that has no threads.
  bool RunOne() {
    std::function<void()> task;
    {
      absl::MutexLock lock(&mutex_);
      task = Pop();
    }
    if (task) task();
    return task != nullptr;
  }

 private:
  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !tasks_.empty();
  }

  std::function<void()> Take() {
    absl::MutexLock lock(&mutex_, absl::Condition(this, &ThreadPool::ShouldWake));
    return Pop();
  }

  std::function<void()> Pop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tasks_.empty()) return nullptr;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  absl::Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_THREAD_POOL_H_
