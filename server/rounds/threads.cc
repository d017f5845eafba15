#include "server/rounds/threads.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/cpu/cpu_device.h"
#include "server/scheduler/alarm.h"
#include "server/scheduler/thread_pool.h"

namespace fanfold::server {
namespace {

class TbbExecutor final : public Executor {
 public:
  explicit TbbExecutor(int threads)
      : threads_(threads),
        limit_(tbb::global_control::max_allowed_parallelism, kernels::TbbThreadLimit(threads)),
        arena_(threads + kSpareThreads, /*reserved_for_masters=*/0),
        blocking_(threads + kSpareThreads) {}

  void Finish() override {
    const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished_ == 0; };
    const absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  }

  void Post(std::function<void()> work) override { arena_.enqueue(Track(std::move(work))); }
  void PostBlocking(std::function<void()> work) override { blocking_.Post(Track(std::move(work))); }

  int threads() const override { return static_cast<int>(threads_); }

  absl::Status ParallelFor(size_t count, absl::FunctionRef<absl::Status(size_t)> work) override {
    if (count == 1) return work(0);
    std::vector<absl::Status> statuses(count);
    // Only `threads_` tasks share the indices, which leaves the spare threads to other jobs.
    std::atomic<size_t> next = 0;
    const auto take_indices = [&](size_t /*task*/) {
      for (size_t i = next++; i < count; i = next++) statuses[i] = work(i);
    };
    // Without isolation, a thread that waits for the loop could start another job's work.
    arena_.execute([&] {
      tbb::this_task_arena::isolate(
          [&] { tbb::parallel_for(size_t{0}, std::min(count, threads_), take_indices); });
    });
    absl::Status first;
    for (const absl::Status& status : statuses) first.Update(status);
    return first;
  }

 private:
  // With these, one job's long step or wait for the store does not hold up the other jobs.
  static constexpr int kSpareThreads = 2;

  // Wraps work so that Finish waits until it has run and has let go of what it holds.
  std::function<void()> Track(std::function<void()> work) {
    CountUnfinished(+1);
    return [this, held = std::make_shared<std::function<void()>>(std::move(work))] {
      std::exchange(*held, nullptr)();
      CountUnfinished(-1);
    };
  }

  void CountUnfinished(int change) {
    const absl::MutexLock lock(&mutex_);
    unfinished_ += change;
  }

  const size_t threads_;
  absl::Mutex mutex_;
  int64_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  const tbb::global_control limit_;
  tbb::task_arena arena_;
  ThreadPool blocking_;
};

class ThreadTimer final : public Timer {
 public:
  void Stop() override {
    thread_.request_stop();
    WakeBy(Clock::now());
    thread_.join();
  }

  void Start(std::function<void()> on_due) override {
    thread_ = std::jthread([this, on_due = std::move(on_due)](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        alarm_.Wait();
        on_due();
      }
    });
  }

  void WakeBy(Clock::time_point time) override { alarm_.Set(time); }
  Clock::time_point now() const override { return Clock::now(); }

 private:
  Alarm alarm_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Executor> MakeTbbExecutor(int threads) {
  return std::make_unique<TbbExecutor>(threads);
}

std::unique_ptr<Timer> MakeThreadTimer() { return std::make_unique<ThreadTimer>(); }

}  // namespace fanfold::server
