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

// Thread-safe. No thread ever waits for another: the one that ends a pass's last task opens the
// next pass. Destroying the executor waits for the batches in progress.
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
  void Enqueue(Work work);

  std::shared_ptr<BatchRun> NewRun(Batch batch) const;
  void Start(const std::shared_ptr<BatchRun>& run);

  // In these three, `home` is the range of tasks that a thread takes from first.

  // Divides the next pass's tasks into ranges, and queues helpers for the ranges after `home`.
  // Returns false, after calling the batch's `done`, if no pass is left.
  bool OpenNextPass(const std::shared_ptr<BatchRun>& run, size_t home);

  // Queues a call to RunTasks for another thread.
  void AddHelper(const std::shared_ptr<BatchRun>& run, size_t home);

  // Runs tasks until none is left to start, or until it is time to let a waiting batch run.
  void RunTasks(const std::shared_ptr<BatchRun>& run, size_t home);

  const int threads_;
  const std::optional<tbb::global_control> limit_;
  tbb::task_arena arena_;
  std::atomic<int64_t> enqueued_ = 0;  // Work in the arena, whether waiting or running.
  std::atomic<int64_t> waiting_ = 0;   // Work in the arena that no thread has started.
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_PARALLEL_EXECUTOR_H_
