// The queue in front of the compiler: fairness, cancellation and memory.

#ifndef FANFOLD_SERVER_SCHEDULER_COMPILE_QUEUE_H_
#define FANFOLD_SERVER_SCHEDULER_COMPILE_QUEUE_H_

#include <chrono>
#include <deque>
#include <list>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/device.h"
#include "server/metrics/metrics.h"
#include "server/scheduler/thread_pool.h"

namespace fanfold::server {

// Thread-safe. A compile's length is unknown beforehand, so each gets a time slice. A compile that
// outlasts its slice is long, and only one long compile runs at a time; a second is stopped, and
// restarted when the first has ended. With two threads, short compiles therefore never wait for
// long ones. Clients take turns, both for slices and for the long compile.
class CompileQueue {
 public:
  // A compile that holds less than this takes nothing from the budget, so that a server whose
  // memory is full still compiles ordinary programs.
  static constexpr int64_t kUncountedBytes = 4 << 20;

  class Task {
   public:
    virtual ~Task() = default;

    // Compiles with `poll`, and returns the compiler's status. It is called again after a restart.
    virtual absl::Status Compile(const kernels::CompilePoll& poll) = 0;

    // Fails if the compile should stop. It must not call the queue.
    virtual absl::Status CheckWanted(Clock::time_point now) = 0;

    // Called once, on any thread and with no lock held.
    virtual void OnCompiled(absl::Status status) = 0;
  };

  // With no threads, compiles wait for RunOne.
  explicit CompileQueue(kernels::BufferPool& pool, int threads = 2,
                        Clock::duration time_slice = std::chrono::milliseconds(20))
      : pool_(pool), time_slice_(time_slice), threads_(threads) {}

  // Runs one waiting compile on this thread, and returns whether there was work to look at.
  bool RunOne() { return threads_.RunOne(); }

  // `client` identifies the task's client, for fairness. It is never dereferenced.
  void Submit(const void* client, std::shared_ptr<Task> task);

  // Ends the task with `status` if it is waiting. A running compile is stopped by CheckWanted.
  void Withdraw(const void* client, const Task& task, absl::Status status);

 private:
  struct Entry {
    const void* client = nullptr;
    std::shared_ptr<Task> task;
  };

  // First in, first out for each client, and round robin among them.
  class FairQueue {
   public:
    bool empty() const { return clients_.empty(); }
    void Push(Entry entry);
    Entry Pop();
    std::shared_ptr<Task> Remove(const void* client, const Task& task);

    // Puts the client's tasks behind everyone else's.
    void MoveToBack(const void* client);

   private:
    struct ClientTasks {
      const void* client;
      std::deque<std::shared_ptr<Task>> tasks;
    };
    std::list<ClientTasks> clients_;
  };

  class Attempt;

  void PostRunNext();
  void RunNext();

  kernels::BufferPool& pool_;
  const Clock::duration time_slice_;

  absl::Mutex mutex_;
  FairQueue untried_ ABSL_GUARDED_BY(mutex_);
  FairQueue long_ ABSL_GUARDED_BY(mutex_);
  bool long_running_ ABSL_GUARDED_BY(mutex_) = false;

  ThreadPool threads_;  // Last, so that its work ends before the other members are destroyed.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_SCHEDULER_COMPILE_QUEUE_H_
