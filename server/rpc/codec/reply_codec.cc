#include "server/rpc/codec/reply_codec.h"

#include "base/shape.h"
#include "kernels/core/node_status.h"
#include "kernels/ops/op.h"
#include "proto/wire/transport.h"
#include "server/rpc/codec/rounds_codec.h"
#include "server/rpc/codec/tensor_codec.h"
#include "server/runtime/reply_size.h"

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

// A visitor of CallResult. It moves from the result where that saves a copy.
struct ResultWriter {
  void operator()(RunResult& result) const {
    v1::RunResponse& response = *reply.mutable_run();
    TensorWriter writer(result.as_lists, chunks);
    for (OutputTensor& output : result.outputs)
      writer.Write(std::move(output), *response.add_outputs());
    for (const ResidentInfo& info : result.updated) WriteTensorInfo(info, *response.add_updated());
    response.set_kernel_nanos(std::chrono::nanoseconds(result.timing.kernel).count());
    response.set_queue_nanos(std::chrono::nanoseconds(result.timing.queued).count());
    response.set_batch_size(result.timing.batch_size);
    if (!result.kept_program.empty()) response.set_kept_program(std::move(result.kept_program));
  }

  void operator()(ExplainResult& result) const {
    v1::ExplainResponse& response = *reply.mutable_explain();
    kernels::Explanation& explanation = *result.explanation;
    for (kernels::Explanation::Kernel& kernel : explanation.kernels) {
      v1::ExplainResponse::Kernel& out = *response.add_kernels();
      out.set_kind(std::move(kernel.kind));
      out.mutable_shape()->Add(kernel.shape.begin(), kernel.shape.end());
      for (std::string& node : kernel.nodes) out.add_nodes(std::move(node));
      out.set_summary(std::move(kernel.summary));
    }
    for (std::string& node : explanation.folded) response.add_folded(std::move(node));
    for (std::string& node : explanation.dead) response.add_dead(std::move(node));
    response.set_peak_bytes(explanation.peak_bytes);
    response.set_text(std::move(explanation.text));
    response.set_dot(std::move(explanation.dot));
  }

  void operator()(const PutResult& result) const {
    WriteTensorInfo(result.info, *reply.mutable_put()->mutable_info());
    reply.mutable_put()->set_stored(result.stored);
  }

  void operator()(GetResult& result) const {
    v1::GetResponse& response = *reply.mutable_get();
    TensorWriter(result.as_list, chunks)
        .Write(std::move(result.tensor), *response.mutable_tensor());
    response.set_version(result.version);
  }

  void operator()(const DeleteResult& /*result*/) const { reply.mutable_remove(); }

  // A page reserves no memory, so it is cut short once it reaches the size that needs none.
  void operator()(const ListResult& result) const {
    v1::ListResponse& response = *reply.mutable_list();
    int64_t bytes = 0;
    for (const auto& [name, resident] : result.tensors) {
      if (bytes >= kLargestUncountedReply) return response.set_more(true);
      v1::TensorInfo& info = *response.add_tensors();
      WriteTensorInfo({name, &resident}, info);
      bytes += static_cast<int64_t>(info.ByteSizeLong());
    }
    response.set_more(result.more);
  }

  void operator()(const CheckpointResult& result) const {
    reply.mutable_checkpoint()->set_tensors(result.tensors);
    reply.mutable_checkpoint()->set_bytes(result.bytes);
  }

  void operator()(const ServerInfo& info) const {
    v1::InfoResponse& response = *reply.mutable_info();
    response.set_version(FANFOLD_VERSION);
    response.set_device(info.device.name);
    response.set_instruction_set(info.device.instruction_set);
    response.set_threads(info.device.threads);
    WriteOps(response);
    for (DType dtype : kAllDTypes) response.add_dtypes(std::string(DTypeName(dtype)));
    for (const char* feature : {"stream", "explain", "store", "put_all", "rounds"})
      response.add_features(feature);
    for (const char* feature : kRoundsFeatures) response.add_features(feature);
    for (const char* feature : {"float32_state", "kept_programs", "zeros"})
      response.add_features(feature);
    if (info.shares_memory) response.add_features("shared_memory");
    if (info.shares_memory) response.add_features("call_socket");
    if (info.has_lanes) response.add_features("lanes");
    if (info.has_checkpoints) response.add_features("checkpoints");

    v1::InfoResponse::Limits& limits = *response.mutable_limits();
    limits.set_max_message_bytes(wire::kMaxMessageBytes);
    limits.set_memory_limit_bytes(info.memory_limit_bytes);
    limits.set_max_rank(base::kMaxRank);
    limits.set_max_nodes(kernels::kMaxNodes);
    limits.set_max_name_bytes(kMaxNameBytes);
    limits.set_max_batch_size(info.limits.max_batch_size);
    limits.set_max_queue_size(info.limits.max_queue_size);
  }

  v1::Reply& reply;
  wire::ChunkSender* chunks;  // Null for a unary call.
};

}  // namespace

void WriteReply(Request& request, v1::Reply& reply, wire::ChunkSender& chunks) {
  reply.set_tag(request.origin().tag);
  if (const absl::Status& status = request.status(); !status.ok()) {
    reply.set_code(static_cast<int>(status.code()));
    reply.set_message(std::string(status.message()));
    reply.set_failed_node(kernels::NodeOf(status).value_or(-1) + 1);
    return;
  }
  CallResult result = request.TakeResult();
  std::visit(ResultWriter{reply, request.origin().caller->is_stream ? &chunks : nullptr}, result);
}

}  // namespace fanfold::server
