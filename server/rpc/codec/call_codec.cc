#include "server/rpc/codec/call_codec.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/compiler/structure.h"
#include "server/rpc/codec/program_codec.h"
#include "server/rpc/codec/tensor_codec.h"

namespace fanfold::server {
namespace {

void DecodeGuards(const google::protobuf::RepeatedPtrField<v1::VersionGuard>& given,
                  VersionGuards& guards) {
  for (const v1::VersionGuard& guard : given) guards.push_back({guard.name(), guard.version()});
}

RunArgs::Encoding DecodeEncoding(v1::Encoding given) {
  if (given == v1::ENCODING_UNSPECIFIED) return RunArgs::Encoding::kAsInputs;
  return given == v1::ENCODING_LIST ? RunArgs::Encoding::kList : RunArgs::Encoding::kRaw;
}

// These limits are checked on the message, since decoding takes memory for each node and tensor.
absl::Status CheckCounts(const v1::RunRequest& request) {
  const v1::Program& program = request.program();
  if (program.nodes_size() > kernels::kMaxNodes) {
    kernels::Node first_excess;
    DecodeNode(program.nodes(kernels::kMaxNodes), first_excess);
    return kernels::TooManyNodes(first_excess, program.nodes_size());
  }
  if (std::max({request.inputs_size(), program.outputs_size(), request.changes_size()}) <=
      2 * kernels::kMaxNodes)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(base::Cat("a program may have at most ",
                                                2 * kernels::kMaxNodes,
                                                " inputs, and as many outputs and changes"));
}

absl::Status DecodeRun(const v1::RunRequest& request, RunArgs& args) {
  FANFOLD_RETURN_IF_ERROR(CheckCounts(request));
  args.name_space = request.name_space();
  DecodeProgram(request.program(), args.program);
  args.program_message_bytes = request.program().ByteSizeLong();
  args.keep_program = request.keep_program();
  args.kept_program = request.kept_program();
  for (const v1::AttributeChange& change : request.changes())
    args.changes.emplace_back(change.node(), DecodeAttribute(change.attribute()));
  args.inputs.reserve(request.inputs_size());
  for (const v1::Tensor& input : request.inputs()) args.inputs.push_back(DecodeTensor(input));
  // One destination past the limit is enough for the request to be refused.
  const int destinations = std::min(request.destinations_size(), RunArgs::kMaxDestinations + 1);
  for (int i = 0; i < destinations; ++i)
    args.destinations.push_back(DecodeTensor(request.destinations(i)));
  if (request.has_output_space()) args.output_space = DecodeRange(request.output_space());
  DecodeGuards(request.if_version(), args.guards);
  args.encoding = DecodeEncoding(request.encoding());
  return absl::OkStatus();
}

PutArgs DecodePut(const v1::PutRequest& request) {
  PutArgs args{request.name_space(), DecodeTensor(request.tensor()), request.if_absent()};
  args.zeros = request.zeros();
  DecodeGuards(request.if_version(), args.guards);
  return args;
}

GetArgs DecodeGet(const v1::GetRequest& request) {
  GetArgs args{request.name_space(), request.name(), request.encoding() == v1::ENCODING_LIST};
  if (request.has_output_space()) args.output_space = DecodeRange(request.output_space());
  return args;
}

DeleteArgs DecodeDelete(const v1::DeleteRequest& request) {
  DeleteArgs args{request.name_space(), request.name()};
  DecodeGuards(request.if_version(), args.guards);
  return args;
}

absl::Status DecodeArgs(const v1::Call& call, CallArgs& args) {
  if (call.has_run()) return DecodeRun(call.run(), args.emplace<RunArgs>());
  if (call.has_explain()) return DecodeRun(call.explain(), args.emplace<RunArgs>());
  if (call.has_put()) args = DecodePut(call.put());
  if (call.has_get()) args = DecodeGet(call.get());
  if (call.has_remove()) args = DecodeDelete(call.remove());
  if (call.has_list()) args = ListArgs{call.list().name_space(), call.list().after()};
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckAllowed(const v1::Call& call, const Scope& scope) {
  const auto check = [&](const auto& request, const char* verb_denied_to_workers = nullptr) {
    FANFOLD_RETURN_IF_ERROR(scope.CheckNamespace(request.name_space()));
    return verb_denied_to_workers != nullptr ? scope.CheckNotWorker(verb_denied_to_workers)
                                             : absl::OkStatus();
  };
  switch (call.request_case()) {
    case v1::Call::kRun:
      return check(call.run(), "run programs");
    case v1::Call::kExplain:
      return check(call.explain(), "explain programs");
    case v1::Call::kPut:
      return check(call.put(), "put");
    case v1::Call::kRemove:
      return check(call.remove(), "delete");
    case v1::Call::kGet:
      return check(call.get());
    case v1::Call::kList:
      return check(call.list());
    case v1::Call::kCheckpoint:
      if (!scope.name_space) return scope.CheckNotWorker("write a checkpoint");
      return absl::PermissionDeniedError(
          "this token is for one namespace, and a checkpoint has them all");
    case v1::Call::kInfo:
    case v1::Call::REQUEST_NOT_SET:
      break;
  }
  return absl::OkStatus();
}

absl::Status AcceptCall(const v1::Call& call, std::shared_ptr<Caller> caller, Clock::time_point now,
                        Clock::time_point deadline, Inbox& inbox, const absl::Status& allowed) {
  // The metrics count a call with no method under Info.
  Request::Origin origin{std::move(caller), Method::kInfo, call.tag(), now, deadline};
  if (call.request_case() == v1::Call::REQUEST_NOT_SET)
    return inbox.Reject(std::move(origin),
                        base::Invalid("the call holds no request that this server knows"));
  origin.method = static_cast<Method>(call.request_case() - v1::Call::kRun);
  if (!allowed.ok()) return inbox.Reject(std::move(origin), allowed);
  if (call.timeout_micros() < 0)
    return inbox.Reject(std::move(origin), base::Invalid("timeout_micros is negative"));
  return inbox.Accept(std::move(origin),
                      [&call](CallArgs& args) { return DecodeArgs(call, args); });
}

}  // namespace fanfold::server
