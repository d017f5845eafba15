// The request that serves Run and Explain.

#ifndef FANFOLD_SERVER_RUNTIME_RUN_REQUEST_H_
#define FANFOLD_SERVER_RUNTIME_RUN_REQUEST_H_

#include <memory>

#include "kernels/compiler/plan_cache.h"
#include "server/runtime/kept_programs.h"
#include "server/runtime/request.h"
#include "server/scheduler/compile_queue.h"
#include "server/store/resident_memory.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// What a run uses beyond its RequestContext.
struct RunContext {
  kernels::PlanCache& plans;
  KeptPrograms& programs;
  CompileQueue& compiles;
  const Regions& regions;
  const ResidentMemory& resident_memory;
  bool has_checkpoints;
};

// Both contexts must outlive the request's work.
std::shared_ptr<Request> MakeRunRequest(const RequestContext& context, const RunContext& run,
                                        Request::Origin origin);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_RUN_REQUEST_H_
