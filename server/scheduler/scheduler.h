// The queue in front of the device: admission, batching and fairness.

#ifndef FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_
#define FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_

#include <array>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/core/invocation.h"
#include "server/metrics/metrics.h"
#include "server/scheduler/alarm.h"

namespace fanfold::server {

// Thread-safe. Work is sorted by cost into lanes that never wait for each other. The cheapest lane
// runs on the thread that calls Dispatch, since waking another would take longer. Within a lane,
// connections take turns, and a batch gathers the tasks of any of them that share its plan. Tasks
// in the last lane may run for any time, so there each connection may always have one running.
class Scheduler {
 public:
  static constexpr size_t kLanes = 4;

  struct Limits {
    int max_batch_size = 64;
    Clock::duration max_batch_delay{};
    int max_queue_size = 1024;
  };

  struct Timing {
    Clock::duration queued{}, kernel{};
    int batch_size = 0;
  };

  class Task;

  // One connection's share of the queue. It must outlive its tickets and tasks.
  class ClientQueue {
    friend class Scheduler;
    std::atomic<int> tickets_ = 0;
    int running_in_last_lane_ = 0;
    std::array<std::deque<std::shared_ptr<Task>>, kLanes> queues_;
  };

  struct ReturnTicket {
    void operator()(ClientQueue* client) const { scheduler->Release(*client); }
    Scheduler* scheduler;
  };

  // A request holds one from when it is accepted until it runs.
  using QueueTicket = std::unique_ptr<ClientQueue, ReturnTicket>;

  class Task {
   public:
    virtual ~Task() = default;
    virtual kernels::Invocation& invocation() = 0;

    // Not OK if the task should no longer start.
    virtual absl::Status CheckWanted(Clock::time_point now) = 0;

    // Called once, on any thread and with no lock held, whether or not the task ran.
    virtual void OnEnded(absl::Status status, const Timing& timing) = 0;

   private:
    friend class Scheduler;
    QueueTicket queue_ticket_;
    ClientQueue* client_ = nullptr;
    Clock::time_point enqueued_;
  };

  // While one is open, Enqueue only queues, so tasks that arrive together can share a batch.
  // Closing any scope dispatches all that is queued, which may run cheap batches on the closing
  // thread. Keep a scope short, and hold no lock when it closes.
  class DispatchScope {
   public:
    explicit DispatchScope(Scheduler& scheduler) : scheduler_(scheduler) {
      ++scheduler_.open_scopes_;
    }
    DispatchScope(const DispatchScope&) = delete;
    DispatchScope& operator=(const DispatchScope&) = delete;
    ~DispatchScope() {
      --scheduler_.open_scopes_;
      scheduler_.Dispatch();
    }

   private:
    Scheduler& scheduler_;
  };

  Scheduler(kernels::Device& device, Metrics& metrics, Limits limits);

  // Requires that no task is queued.
  ~Scheduler();

  // When the queue is full, refuses; or, if another connection holds more of it, ends that one's
  // newest task.
  absl::StatusOr<QueueTicket> Admit(ClientQueue& client);

  // Queues the task, and dispatches at once unless a DispatchScope is open. So the task may run and
  // end before this returns.
  void Enqueue(std::shared_ptr<Task> task, QueueTicket ticket);

  // Ends the task with `status` if it is still queued.
  void Withdraw(ClientQueue& client, Task& task, absl::Status status);

  // Whether a task of this cost would queue behind work that may take any time.
  bool MayWaitLong(const ClientQueue& client, double cost);

  // From now on no batch waits to fill.
  void StopDelaying();

  const Limits& limits() const { return limits_; }
  int depth() const { return depth_; }

  // Whether the device has none of its batches.
  bool idle() const { return running_ == 0; }

 private:
  using Tasks = std::vector<std::shared_ptr<Task>>;

  struct Lane {
    std::deque<ClientQueue*> turns;  // Those with tasks here.
    int running = 0;
  };

  // Starts every batch that is due and has room in its lane.
  void Dispatch();

  void Release(ClientQueue& client);
  absl::Status QueueFull() const;
  std::shared_ptr<Task> Remove(ClientQueue& client, size_t lane, size_t index)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Tasks TakeBatch(size_t lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Launch(size_t lane, Tasks tasks);
  void LeaveLane(size_t lane, Task& first);

  kernels::Device& device_;
  Metrics& metrics_;
  const Limits limits_;
  const int batches_per_lane_;
  std::atomic<int> depth_ = 0;
  std::atomic<int> open_scopes_ = 0;
  std::atomic<int> running_ = 0;  // Submitted batches, until their last use of the scheduler.

  absl::Mutex mutex_;
  std::array<Lane, kLanes> lanes_ ABSL_GUARDED_BY(mutex_);

  std::atomic<bool> delaying_;
  Alarm alarm_;  // For when a delayed batch is due.
  std::jthread timer_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_
