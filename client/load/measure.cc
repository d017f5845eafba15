#include "client/load/measure.h"

#include <sys/prctl.h>

#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>

#include "base/status.h"

namespace fanfold::load {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr auto kProgressEvery = std::chrono::milliseconds(250);

class LoadRun {
 public:
  LoadRun(std::span<const Workload* const> connections, const LoadLevel& level)
      : connections_(connections), level_(level) {}

  Measurement Run(const std::function<void(const Measurement&)>& progress) {
    std::jthread generator([this] {
      level_.rate > 0 ? RunOpenLoop() : RunClosedLoop();
      ReleaseSlot();
    });
    std::unique_lock lock(mutex_);
    while (!drained_.wait_for(lock, kProgressEvery, [&] { return outstanding_ == 0; })) {
      Measurement so_far = measurement_;
      lock.unlock();
      so_far.seconds = Seconds(Clock::now() - start_).count();
      progress(so_far);
      lock.lock();
    }
    const Clock::time_point end =
        measurement_.server_lost ? Clock::now() : std::max(end_, last_reply_);
    measurement_.seconds = std::max(Seconds(end - start_).count(), 0.0);
    return measurement_;
  }

 private:
  // Keeps `concurrency` requests in flight. Each request's callback sends the next.
  void RunClosedLoop() {
    for (int64_t slot = 0; slot < level_.concurrency; ++slot) {
      std::unique_lock lock(mutex_);
      ++outstanding_;
      const size_t number = next_number_++;
      lock.unlock();
      Send(*connections_[slot % connections_.size()], number, Clock::now());
    }
  }

  // Latency counts from when a request was due, so a slow server cannot hide its queue by holding
  // up the sender.
  void RunOpenLoop() {
    prctl(PR_SET_TIMERSLACK, 1);
    std::mt19937_64 random;
    std::exponential_distribution<double> gaps(level_.rate);
    const double length = Seconds(level_.warmup + level_.duration).count();
    double offset = 0;
    for (size_t turn = 0; offset < length; ++turn) {
      const auto due = start_ - level_.warmup + duration_cast<Clock::duration>(Seconds(offset));
      std::this_thread::sleep_until(due);
      std::unique_lock lock(mutex_);
      room_.wait_until(lock, end_, [&] { return outstanding_ <= level_.max_outstanding; });
      if (measurement_.server_lost) return;
      if (outstanding_ > level_.max_outstanding || Clock::now() > end_ + kProgressEvery) {
        measurement_.unsent =
            std::llround(Seconds(end_ - std::max(due, start_)).count() * level_.rate);
        return;
      }
      ++outstanding_;
      lock.unlock();
      Send(*connections_[turn % connections_.size()], turn, due);
      offset = level_.poisson ? offset + gaps(random) : (turn + 1) / level_.rate;
    }
  }

  void Send(const Workload& workload, size_t number, Clock::time_point due) {
    workload.Submit(number, level_.call).OnDone([this, &workload, number, due](const Future& done) {
      const Clock::time_point now = Clock::now();
      const bool right = done.error() == nullptr && workload.IsRight(number, done.Get());
      std::unique_lock lock(mutex_);
      Record(done, right, due, now);
      const bool again = level_.rate == 0 && now < end_ && !measurement_.server_lost;
      const size_t next = next_number_++;
      lock.unlock();
      again ? Send(workload, next, Clock::now()) : ReleaseSlot();
    });
  }

  void Record(const Future& done, bool right, Clock::time_point due, Clock::time_point now) {
    last_reply_ = std::max(last_reply_, now);
    const Error* error = done.error();
    if (right) {
      if (due < start_) return;
      measurement_.latency.Add(now - due);
      measurement_.batches += 1.0 / std::max(done.Get().batch_size, 1);
    } else if (error == nullptr) {
      ++measurement_.wrong;
    } else if (error->code() == Code::kResourceExhausted) {
      if (due >= start_ && measurement_.refused++ == 0) measurement_.first_refusal = error->what();
    } else {
      measurement_.server_lost |= error->code() == Code::kUnavailable;
      if (measurement_.failed++ > 0) return;
      measurement_.first_failure = base::Cat(CodeName(error->code()), ": ", error->what());
    }
  }

  void ReleaseSlot() {
    const std::lock_guard lock(mutex_);
    room_.notify_one();
    if (--outstanding_ == 0) drained_.notify_one();
  }

  const std::span<const Workload* const> connections_;
  const LoadLevel& level_;
  const Clock::time_point start_ = Clock::now() + level_.warmup;
  const Clock::time_point end_ = start_ + level_.duration;

  std::mutex mutex_;
  std::condition_variable room_;
  std::condition_variable drained_;
  // Requests in flight, and one for the generator while it runs.
  int64_t outstanding_ = 1;
  size_t next_number_ = 0;
  Clock::time_point last_reply_;
  Measurement measurement_;
};

}  // namespace

Measurement Measure(std::span<const Workload* const> connections, const LoadLevel& level,
                    const std::function<void(const Measurement&)>& progress) {
  return LoadRun(connections, level).Run(progress);
}

}  // namespace fanfold::load
