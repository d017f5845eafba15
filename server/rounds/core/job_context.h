// What jobs are served with.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_

#include <atomic>

#include "server/rounds/core/arithmetic.h"
#include "server/scheduler/alarm.h"
#include "server/scheduler/thread_pool.h"
#include "server/store/checkpointer.h"

namespace fanfold::server {

struct JobContext {
  struct Parts {
    kernels::BufferPool& pool;
    Store& store;
    const Residence& residence;
    Checkpointer* checkpointer;  // Null without a state directory.
    Metrics& metrics;
    int threads;  // With 0 nothing runs by itself; see Jobs::Tick and Jobs::RunOne.
  };

  // Some threads are spare, since a step may wait for the store or for a checkpoint.
  explicit JobContext(const Parts& given)
      : parts(given), arithmetic(given.pool), crew(given.threads > 0 ? given.threads + 2 : 0) {}

  // Runs work(0) to work(count - 1) on the calling thread and the crew, and gives the first error.
  absl::Status Spread(size_t count, absl::FunctionRef<absl::Status(size_t)> work) {
    std::vector<absl::Status> statuses(count);
    crew.Share(count, std::max(parts.threads - 1, 0), [&](size_t i) { statuses[i] = work(i); });
    absl::Status first;
    for (const absl::Status& status : statuses) first.Update(status);
    return first;
  }

  const Parts parts;
  Arithmetic arithmetic;
  Alarm alarm;
  std::atomic<bool> draining = false;
  ThreadPool crew;  // Last, so that its work ends before the rest goes.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_
