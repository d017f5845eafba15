#include "server/rounds/threads.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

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
  // Each blocking thread can keep one job's step going, and the spare ones can wait for the store.
  explicit TbbExecutor(int threads)
      : limit_(tbb::global_control::max_allowed_parallelism, kernels::TbbThreadLimit(threads)),
        arena_(threads, /*reserved_for_masters=*/0),
        blocking_(threads + kSpareBlockingThreads) {}

  void Finish() override {
    const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished_ == 0; };
    const absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  }

  void Post(std::function<void()> work) override { arena_.enqueue(Track(std::move(work))); }
  void PostBlocking(std::function<void()> work) override { blocking_.Post(Track(std::move(work))); }

  absl::Status ParallelFor(size_t count, absl::FunctionRef<absl::Status(size_t)> work) override {
    if (count == 1) return work(0);
    std::vector<absl::Status> statuses(count);
    arena_.execute(
        [&] { tbb::parallel_for(size_t{0}, count, [&](size_t i) { statuses[i] = work(i); }); });
    absl::Status first;
    for (const absl::Status& status : statuses) first.Update(status);
    return first;
  }

 private:
  static constexpr int kSpareBlockingThreads = 2;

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
