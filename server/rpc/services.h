// What requests are served with.

#ifndef FANFOLD_SERVER_RPC_SERVICES_H_
#define FANFOLD_SERVER_RPC_SERVICES_H_

#include <atomic>

#include "kernels/compiler/plan_cache.h"
#include "server/metrics/metrics.h"
#include "server/rounds/jobs.h"
#include "server/scheduler/compile_queue.h"
#include "server/scheduler/scheduler.h"
#include "server/scheduler/thread_pool.h"
#include "server/security/tokens.h"
#include "server/store/checkpointer.h"
#include "server/store/residence.h"
#include "server/store/store.h"
#include "server/transport/regions.h"

namespace fanfold::server {

struct Services {
  kernels::BufferPool& pool;
  kernels::Device& device;
  kernels::PlanCache& plans;
  CompileQueue& compiles;
  Scheduler& scheduler;
  ThreadPool& blocking_pool;
  Store& store;
  const Residence& residence;
  Checkpointer* checkpointer;  // Null without a state directory.
  Regions& regions;
  Metrics& metrics;
  Jobs& jobs;
  bool shares_memory;
  const Tokens* tokens = nullptr;  // Null if none is needed.

  std::atomic<bool> draining = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_SERVICES_H_
