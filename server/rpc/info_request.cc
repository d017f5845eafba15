// Info: what this server is, offers and allows.

#include "kernels/ops/op.h"
#include "proto/wire/transport.h"
#include "server/rpc/request.h"
#include "server/rpc/rounds_codec.h"

namespace fanfold::server {
namespace {

void WriteOps(v1::InfoResponse& response) {
  for (const kernels::Op& op : kernels::AllOps()) {
    v1::InfoResponse::Op& out = *response.add_ops();
    out.set_name(std::string(op.name));
    for (const kernels::Operand& operand : op.operands) out.add_operands(std::string(operand.name));
    for (std::string_view attribute : op.attributes) out.add_attributes(std::string(attribute));
    out.set_results(op.results);
    out.set_kind(std::string(op.kind));
  }
  v1::InfoResponse::Op& grad = *response.add_ops();
  grad.set_name("grad");
  for (const char* operand : {"y", "upstream", "x..."}) grad.add_operands(operand);
  grad.set_kind("gradient");
}

class InfoRequest final : public Request {
 public:
  using Request::Request;

 private:
  absl::Status Decode(const v1::Call& /*call*/) override { return absl::OkStatus(); }
  void Execute() override { Finish(absl::OkStatus()); }

  void WriteResponse(v1::Reply& reply, wire::ChunkSender& /*chunks*/) override {
    v1::InfoResponse& response = *reply.mutable_info();
    const kernels::Device::Description device = services().device.Describe();
    response.set_version(FANFOLD_VERSION);
    response.set_device(device.name);
    response.set_instruction_set(device.instruction_set);
    response.set_threads(device.threads);
    WriteOps(response);
    for (DType dtype : kAllDTypes) response.add_dtypes(std::string(DTypeName(dtype)));
    for (const char* feature : {"stream", "explain", "store", "put_all", "rounds"})
      response.add_features(feature);
    for (const char* feature : kRoundsFeatures) response.add_features(feature);
    response.add_features("float32_state");
    if (services().shares_memory) response.add_features("shared_memory");
    if (services().checkpointer != nullptr) response.add_features("checkpoints");

    v1::InfoResponse::Limits& limits = *response.mutable_limits();
    limits.set_max_message_bytes(wire::kMaxMessageBytes);
    limits.set_memory_limit_bytes(services().pool.limit_bytes());
    limits.set_max_rank(base::kMaxRank);
    limits.set_max_nodes(kernels::kMaxNodes);
    limits.set_max_name_bytes(kMaxNameBytes);
    limits.set_max_batch_size(services().scheduler.limits().max_batch_size);
    limits.set_max_queue_size(services().scheduler.limits().max_queue_size);
  }
};

}  // namespace

std::shared_ptr<Request> MakeInfoRequest(Request::Origin origin) {
  return std::make_shared<InfoRequest>(std::move(origin));
}

}  // namespace fanfold::server
