#include "server/runtime/runtime.h"

namespace fanfold::server {
namespace {

class InfoRequest final : public Request {
 public:
  InfoRequest(const RequestContext& context, const ServerInfo& info, Origin origin)
      : Request(context, std::move(origin)), info_(info) {}

  CallResult TakeResult() override { return info_; }

 private:
  absl::Status Prepare(CallArgs& /*args*/) override { return absl::OkStatus(); }
  void Execute() override { Finish(absl::OkStatus()); }

  const ServerInfo& info_;
};

}  // namespace

Runtime::Runtime(const Parts& parts, const Settings& settings)
    : info_{.device = parts.device.Describe(),
            .memory_limit_bytes = parts.pool.limit_bytes(),
            .limits = settings.limits,
            .shares_memory = settings.shares_memory,
            .has_checkpoints = parts.checkpointer != nullptr,
            .has_lanes = settings.has_lanes},
      plans_(parts.device, parts.pool, settings.plan_cache_bytes),
      programs_(settings.kept_program_bytes),
      scheduler_(parts.device, parts.metrics, settings.limits),
      copy_threads_(settings.background_threads),
      compiles_(parts.pool, settings.background_threads),
      request_context_{parts.pool, parts.store, scheduler_, parts.metrics, draining_},
      run_context_{plans_,
                   programs_,
                   compiles_,
                   parts.regions,
                   parts.resident_memory,
                   info_.has_checkpoints},
      store_context_{parts.regions, parts.resident_memory, copy_threads_, parts.checkpointer} {}

std::shared_ptr<Request> Runtime::MakeRequest(Request::Origin origin) {
  switch (origin.method) {
    case Method::kRun:
    case Method::kExplain:
      return MakeRunRequest(request_context_, run_context_, std::move(origin));
    case Method::kInfo:
      return std::make_shared<InfoRequest>(request_context_, info_, std::move(origin));
    default:
      return MakeStoreRequest(request_context_, store_context_, std::move(origin));
  }
}

void Runtime::Drain() {
  draining_ = true;
  scheduler_.StopDelaying();
}

}  // namespace fanfold::server
