// Runs the phases of each batch on oneTBB threads.

#ifndef FANFOLD_KERNELS_CPU_PARALLEL_EXECUTOR_H_
#define FANFOLD_KERNELS_CPU_PARALLEL_EXECUTOR_H_

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/core/device.h"
#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

// A plan, as the phases that run it.
struct CpuExecutable : Executable {
  Phases phases;
  size_t first_update_phase = SIZE_MAX;  // The first phase of Plan::first_update_kernel.
};

// Thread-safe. The thread that ends a pass's last task opens the next pass, so none of the arena's
// threads waits for another. A thread that calls RunInline is a guest of its batch.
// Destroying the executor waits for the batches in progress.
class Executor {
 public:
  // Also sets oneTBB's process-wide limit on threads, which counts the calling thread and so must
  // be above `threads`.
  Executor(int threads, int process_thread_limit);

  // An executor for callers that use only RunInline, which then does all the work on their thread.
  Executor();

  ~Executor();

  int threads() const { return threads_; }

  // These keep the contracts of Device's methods. The batch must hold a CpuExecutable.
  void Submit(Batch batch);
  void RunInline(Batch batch);

 private:
  struct TaskRange;
  struct BatchRun;

  template <typename Work>
  void Enqueue(tbb::task_arena& arena, Work work);

  std::shared_ptr<BatchRun> NewRun(Batch batch) const;

  // In these four, `home` is the range of tasks that a thread takes from first.

  // Divides the next pass's tasks into ranges, and queues helpers for the ranges after `home`.
  // Returns false, after calling the batch's `done`, if no pass is left.
  bool OpenNextPass(const std::shared_ptr<BatchRun>& run, size_t home);

  // Queues a call to RunTasks for another thread.
  void AddHelper(const std::shared_ptr<BatchRun>& run, size_t home);

  // Hands a guest's place to a thread of the arena.
  void Leave(const std::shared_ptr<BatchRun>& run, size_t home);

  // Runs tasks until none is left to start, and then returns true. It returns false if it has ended
  // the batch, or has given way to another.
  bool RunTasks(const std::shared_ptr<BatchRun>& run, size_t home, bool guest);

  const int threads_;
  const std::optional<tbb::global_control> limit_;
  tbb::task_arena arena_;
  // Work wakes all of an arena's threads, so a guest's helpers go to one that has a thread fewer.
  tbb::task_arena guests_arena_;
  std::atomic<int64_t> enqueued_ = 0;  // Work in both arenas, whether waiting or running.
  std::atomic<int64_t> in_arena_ = 0;  // The part of that in `arena_`.
  std::atomic<int64_t> waiting_ = 0;   // The part of that which no thread has started.
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_PARALLEL_EXECUTOR_H_
