// Serves the calls of the Runtime service, with no gRPC or protobuf.

#ifndef FANFOLD_SERVER_RUNTIME_RUNTIME_H_
#define FANFOLD_SERVER_RUNTIME_RUNTIME_H_

#include <atomic>
#include <memory>

#include "server/runtime/run_request.h"
#include "server/runtime/store_requests.h"

namespace fanfold::server {

// Thread-safe. It owns the plan cache, the two queues and their threads, and makes the requests
// that use them. Every request must have finished before it is destroyed.
class Runtime {
 public:
  // The parts that the runtime shares with the rest of the server. They must outlive it.
  struct Parts {
    kernels::BufferPool& pool;
    kernels::Device& device;
    Store& store;
    const ResidentMemory& resident_memory;
    const Regions& regions;
    Checkpointer* checkpointer;  // Null without a state directory.
    Metrics& metrics;
  };

  struct Settings {
    Scheduler::Limits limits;
    bool shares_memory = false;  // Whether clients have a socket on which to register regions.
    bool has_lanes = false;      // Whether streams are offered lanes.
    int64_t plan_cache_bytes = 48 << 20;
    int64_t kept_program_bytes = 32 << 20;

    // The number of threads for compiles, and again for copies. With 0, both wait for RunOne.
    int background_threads = 2;
  };

  Runtime(const Parts& parts, const Settings& settings);

  // An Inbox calls this, and then drives the request.
  std::shared_ptr<Request> MakeRequest(Request::Origin origin);

  // Refuses new requests with UNAVAILABLE, and stops holding batches back to fill them.
  void Drain();

  // Runs one waiting copy or compile on this thread, and returns whether there was one.
  bool RunOne() { return copy_threads_.RunOne() || compiles_.RunOne(); }

  const std::atomic<bool>& draining() const { return draining_; }
  const ServerInfo& info() const { return info_; }
  KeptPrograms& programs() { return programs_; }
  Scheduler& scheduler() { return scheduler_; }

 private:
  const ServerInfo info_;
  std::atomic<bool> draining_ = false;
  kernels::PlanCache plans_;
  KeptPrograms programs_;
  Scheduler scheduler_;

  // These two finish their work when they are destroyed, and that work uses the members above.
  ThreadPool copy_threads_;
  CompileQueue compiles_;

  const RequestContext request_context_;
  const RunContext run_context_;
  const StoreContext store_context_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_RUNTIME_H_
