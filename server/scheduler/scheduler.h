// The queue in front of the device: admission, batching and fairness.

#ifndef FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_
#define FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/core/invocation.h"
#include "server/metrics/metrics.h"
#include "server/scheduler/alarm.h"

namespace fanfold::server {

// Thread-safe. Tasks are sorted by cost into tiers, and no tier waits for another. The cheapest
// tier runs on the thread that dispatches, since waking another thread would take longer than the
// work. Within a tier clients take turns, and a batch gathers tasks with the same plan from any
// client. A task in the last tier may run for any time, so there every client may have one running
// even when the tier is full.
class Scheduler {
 public:
  static constexpr size_t kTiers = 4;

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

  // One client's queued tasks. It must outlive its tickets and tasks.
  class ClientQueue {
    friend class Scheduler;
    std::atomic<int> tickets_ = 0;
    int running_in_last_tier_ = 0;
    std::array<std::deque<std::shared_ptr<Task>>, kTiers> queues_;
  };

  struct ReturnTicket {
    void operator()(ClientQueue* client) const { scheduler->Release(*client); }
    Scheduler* scheduler;
  };

  // The right to one slot of the queue. A request holds a ticket from admission until it runs.
  using QueueTicket = std::unique_ptr<ClientQueue, ReturnTicket>;

  class Task {
   public:
    virtual ~Task() = default;
    virtual kernels::Invocation& invocation() = 0;

    // Fails if the task has been stopped or has expired, and so must not start.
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

  // Offers this thread for one of the client's own batches. If the thread starts such a batch while
  // the device is idle, that batch is set aside for Run, which saves waking a device thread.
  class Volunteer {
   public:
    Volunteer(Scheduler& scheduler, const ClientQueue& client);
    Volunteer(const Volunteer&) = delete;

    // Must be called once, with no lock held. Returns whether there was a batch.
    bool Run();

   private:
    friend class Scheduler;
    Scheduler& scheduler_;
    const ClientQueue& client_;
    std::optional<kernels::Batch> batch_;
  };

  Scheduler(kernels::Device& device, Metrics& metrics, Limits limits);

  // Requires that no task is queued.
  ~Scheduler();

  // Takes a ticket. If the queue is full, the client with the most tickets loses: either this call
  // fails, or that client's newest task in its most costly tier ends with RESOURCE_EXHAUSTED.
  absl::StatusOr<QueueTicket> Admit(ClientQueue& client);

  // Queues the task, and dispatches at once unless a DispatchScope is open. So the task may run and
  // end before this returns.
  void Enqueue(std::shared_ptr<Task> task, QueueTicket ticket);

  // Ends the task with `status` if it is still queued.
  void Withdraw(ClientQueue& client, Task& task, absl::Status status);

  // Whether a task of this cost would queue behind work that may take any time.
  bool MayWaitLong(const ClientQueue& client, double cost);

  // Stops holding batches back to fill them. For when the server drains.
  void StopDelaying();

  const Limits& limits() const { return limits_; }
  int depth() const { return depth_; }

  // Whether no batch that was submitted to the device is unfinished.
  bool idle() const { return running_ == 0; }

 private:
  using Tasks = std::vector<std::shared_ptr<Task>>;

  struct Tier {
    std::deque<ClientQueue*> turns;  // The clients with tasks in this tier, next turn first.
    int running = 0;
  };

  // Starts every batch that is due and has room in its tier.
  void Dispatch();

  void Release(ClientQueue& client);
  absl::Status QueueFull() const;
  std::shared_ptr<Task> Remove(ClientQueue& client, size_t tier, size_t index)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Tasks TakeBatch(size_t tier) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Launch(size_t tier, Tasks tasks);
  void LeaveTier(size_t tier, Task& first);

  kernels::Device& device_;
  Metrics& metrics_;
  const Limits limits_;
  const int batches_per_tier_;
  std::atomic<int> depth_ = 0;
  std::atomic<int> open_scopes_ = 0;
  std::atomic<int> running_ = 0;  // Submitted batches that may still use the scheduler.

  absl::Mutex mutex_;
  std::array<Tier, kTiers> tiers_ ABSL_GUARDED_BY(mutex_);

  std::atomic<bool> delaying_;
  Alarm alarm_;  // Wakes `timer_` when a delayed batch is due.
  std::jthread timer_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_SCHEDULER_H_
