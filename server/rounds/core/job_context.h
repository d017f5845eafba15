// The store, memory pool and threads that all jobs share.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_

#include <atomic>

#include "server/rounds/core/arithmetic.h"
#include "server/rounds/core/executor.h"
#include "server/store/checkpointer.h"

namespace fanfold::server {

struct JobContext {
  kernels::BufferPool& pool;
  Store& store;
  const ResidentMemory& resident_memory;
  Checkpointer* checkpointer;  // Null without a state directory.
  Metrics& metrics;
  Executor& executor;
  Timer& timer;
  std::string spill_directory;  // Empty unless the operator has named one.

  Arithmetic arithmetic{pool};
  std::atomic<bool> draining = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_CONTEXT_H_
