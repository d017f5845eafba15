// The Client's verbs that are unary calls.

#include "client/cpp/session.h"
#include "fanfold/client.h"

namespace fanfold {

std::vector<Resident> Client::List(const CallOptions& options) {
  std::vector<Resident> all;
  v1::ListRequest request;
  request.set_name_space(session_->options().name_space);
  v1::ListResponse page;
  do {
    if (!all.empty()) request.set_after(all.back().name);
    internal::ParseResponse(
        session_->Ask("/fanfold.v1.Runtime/List", request.SerializeAsString(), options), page);
    for (const auto& info : page.tensors()) all.push_back(internal::DecodeResident(info));
  } while (page.more() && !page.tensors().empty());
  return all;
}

CheckpointInfo Client::Checkpoint(const CallOptions& options) {
  v1::CheckpointResponse response;
  internal::ParseResponse(session_->Ask("/fanfold.v1.Runtime/Checkpoint", "", options), response);
  return {response.tensors(), response.bytes()};
}

ServerInfo Client::Info(const CallOptions& options) {
  v1::InfoResponse response;
  internal::ParseResponse(session_->Ask("/fanfold.v1.Runtime/Info", "", options), response);
  const auto& limits = response.limits();
  ServerInfo info{.version = response.version(),
                  .device = response.device(),
                  .instruction_set = response.instruction_set(),
                  .threads = response.threads(),
                  .dtypes = internal::ToVector(response.dtypes()),
                  .features = internal::ToVector(response.features()),
                  .limits = {limits.max_message_bytes(), limits.memory_limit_bytes(),
                             limits.max_rank(), limits.max_nodes(), limits.max_name_bytes(),
                             limits.max_batch_size(), limits.max_queue_size()}};
  for (const auto& op : response.ops()) {
    info.ops.push_back({op.name(), op.kind(), internal::ToVector(op.operands()),
                        internal::ToVector(op.attributes()), op.results()});
  }
  return info;
}

bool Client::Health(const CallOptions& options) {
  // A HealthCheckResponse has one field, `status = 1`, and SERVING is 1.
  return session_->Ask("/grpc.health.v1.Health/Check", "", options).starts_with("\x08\x01");
}

}  // namespace fanfold
