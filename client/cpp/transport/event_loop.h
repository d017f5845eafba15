// A gRPC completion queue and a list of timed tasks, which the waiting threads take turns to poll.
//
// Waking a second thread costs a large part of a loopback round trip, so a thread that waits for a
// reply handles the queue's events itself. The loop's own thread polls only when no such thread
// does. The thread that is polling is called the poller. Events and tasks run on it, one at a time,
// with no lock held.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_EVENT_LOOP_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_EVENT_LOOP_H_

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/lanes/lane_threads.h"
#include "client/cpp/clock.h"
#include "proto/wire/spinner.h"

namespace fanfold::internal {

// A deadline as gRPC takes it.
gpr_timespec ToTimespec(Clock::time_point time);

class EventLoop {
 public:
  // The tag of every operation on the queue is a pointer to an Event.
  using Event = std::function<void(bool ok)>;
  using Task = std::function<void()>;

  // Something to wait for, which happens once.
  class Signal {
   public:
    bool raised() const { return raised_.load(std::memory_order_acquire); }

   private:
    friend class EventLoop;
    std::atomic<bool> raised_ = false;
    std::condition_variable changed_;
    std::vector<Task> tasks_;
  };

  EventLoop();
  ~EventLoop();

  // Ends the lanes' threads, runs the tasks that remain, due or not, and ends the loop's thread. No
  // operation may be outstanding on the queue, and every lane must be closed. Afterwards Post runs
  // its task at once.
  void Stop();

  grpc::CompletionQueue* queue() { return &queue_; }
  bool OnPoller() const { return poller_.load() == std::this_thread::get_id(); }

  // The threads of the client's lanes, which start at the first call. On the poller only. Throws
  // std::system_error if the process is out of threads or descriptors.
  lanes::LaneThreads& lane_threads();

  void Post(Task task) { Schedule({}, nullptr, std::move(task)); }

  // As Post, for a caller that goes on to Await or EnsurePoller, and so need not wake a thread.
  void Enqueue(Task task) { Schedule({}, this, std::move(task)); }

  // Runs `task` when the loop's own thread next polls and has nothing due. On the poller only.
  void Defer(Task task) { deferred_.push_back(std::move(task)); }

  // Runs `task` at `time`, unless Unschedule is called first with the same time and key.
  void Schedule(Clock::time_point time, const void* key, Task task);
  void Unschedule(Clock::time_point time, const void* key);

  // Counts a signal that is yet to be raised. While there are any, a thread that stops polling
  // wakes another to take over.
  void Expect() { expected_.fetch_add(1, std::memory_order_relaxed); }

  // Makes sure that some thread polls. Call it after starting work that the caller will not wait
  // for.
  void EnsurePoller();

  // Wakes the signal's waiters and runs its tasks. Each call undoes one Expect. On the poller only.
  void Raise(Signal& signal);

  // Runs `task` on the poller once the signal has been raised.
  void After(Signal& signal, Task task);

  // Waits until the signal is raised or the deadline passes, and returns signal.raised(). Must not
  // be called on the poller.
  bool Await(Signal& signal, Clock::time_point deadline = kNever);

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool HasPoller() const { return poller_.load() != std::thread::id(); }
  bool RunTaskDueBy(Lock& lock, Clock::time_point time);
  void Step(Lock& lock, Clock::time_point deadline);
  // Returns whether there was an event by the deadline.
  bool HandleNext(gpr_timespec deadline);
  void RunDeferred(Lock& lock);
  void Interrupt();
  void HandOverPolling();
  void Serve();

  grpc::CompletionQueue queue_;
  std::atomic<int64_t> expected_ = 0;
  std::atomic<std::thread::id> poller_;  // Written under mutex_.

  // Only the poller uses these three, until Stop.
  std::unique_ptr<lanes::LaneThreads> lane_threads_;
  std::vector<Task> deferred_;
  wire::Spinner spinner_;

  std::mutex mutex_;
  std::multimap<Clock::time_point, std::pair<const void*, Task>> tasks_;
  std::vector<Signal*> waiting_;
  uint64_t awaits_ = 0;
  // When the poller next wakes by itself.
  Clock::time_point polling_until_;
  bool interrupting_ = false;
  bool wanted_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
  std::condition_variable thread_wanted_;

  grpc::Alarm interrupt_;
  Event on_interrupt_;
  std::thread thread_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_EVENT_LOOP_H_
