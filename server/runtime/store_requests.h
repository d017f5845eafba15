// The requests that reach the store without running a kernel: Put, Get, Delete, List and
// Checkpoint.

#ifndef FANFOLD_SERVER_RUNTIME_STORE_REQUESTS_H_
#define FANFOLD_SERVER_RUNTIME_STORE_REQUESTS_H_

#include <memory>

#include "server/runtime/request.h"
#include "server/scheduler/thread_pool.h"
#include "server/store/checkpointer.h"
#include "server/store/resident_memory.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// What these requests use beyond their RequestContext.
struct StoreContext {
  const Regions& regions;
  const ResidentMemory& resident_memory;
  ThreadPool& copy_threads;    // For copies to and from a region or the device.
  Checkpointer* checkpointer;  // Null without a state directory.
};

// Both contexts must outlive the request's work.
std::shared_ptr<Request> MakeStoreRequest(const RequestContext& context, const StoreContext& store,
                                          Request::Origin origin);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_STORE_REQUESTS_H_
