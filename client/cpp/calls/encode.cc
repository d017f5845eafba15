#include <algorithm>
#include <array>

#include "absl/hash/hash.h"
#include "base/units.h"
#include "client/cpp/calls/call_attempt.h"
#include "client/cpp/fail.h"
#include "proto/wire/transport.h"

namespace fanfold::internal {
namespace {

using Verb = Request::Verb;

// Once a call holds this many inline bytes, even its small tensors go in chunks.
constexpr size_t kMaxInlineBytes = wire::kChunkBytes;

// The most that AnnounceLaneUpload adds to a message.
constexpr size_t kLaneTagBytes = 12;

void WriteProgram(const Graph& graph, v1::RunRequest& request) {
  request.set_keep_program(graph.identity != nullptr);
  v1::Program& out = *request.mutable_program();
  for (const Graph::Node& node : graph.nodes) {
    v1::Node& written = *out.add_nodes();
    written.set_op(node.op);
    for (const std::string& name : node.inputs) written.add_inputs(name);
    for (const std::string& name : node.outputs) written.add_outputs(name);
    for (const Attribute& a : node.attributes) WriteAttribute(a, *written.add_attributes());
  }
  for (const std::string& name : graph.outputs) out.add_outputs(name);
}

void WriteKept(const Graph& graph, const std::string& token, v1::RunRequest& out) {
  out.set_kept_program(token);
  for (const auto& [node, attribute] : graph.varying) {
    v1::AttributeChange& change = *out.add_changes();
    change.set_node(node);
    WriteAttribute(graph.nodes[node].attributes[attribute], *change.mutable_attribute());
  }
}

void WritePlain(const Plain& plain, v1::Tensor& out) {
  out.mutable_shape()->Add(plain.shape.begin(), plain.shape.end());
  if (const auto* floats = std::get_if<std::vector<double>>(&plain.values)) {
    out.mutable_floats()->Add(floats->begin(), floats->end());
  } else if (const auto* ints = std::get_if<std::vector<int64_t>>(&plain.values)) {
    out.mutable_ints()->Add(ints->begin(), ints->end());
  } else {
    for (const bool flag : std::get<std::vector<bool>>(plain.values)) out.add_bools(flag);
  }
}

// Hashes the parts of a request that usually decide the sizes of its results.
size_t HashOf(const Request& request) {
  size_t hash = absl::HashOf(request.name, request.options.out.size());
  for (const auto& [name, operand] : request.inputs) {
    if (const auto* tensor = operand.get_if<Tensor>()) {
      hash = absl::HashOf(hash, tensor->dtype(), tensor->shape());
    } else if (const auto* resident = operand.get_if<Resident>()) {
      hash = absl::HashOf(hash, resident->name);
    }
  }
  if (request.graph == nullptr) return hash;
  if (request.graph->identity != nullptr) return absl::HashOf(hash, request.graph->identity.get());
  for (const Graph::Node& node : request.graph->nodes) {
    hash = absl::HashOf(hash, node.op);
    for (const Attribute& attribute : node.attributes) {
      if (const auto* list = std::get_if<Shape>(&attribute.value)) hash = absl::HashOf(hash, *list);
    }
  }
  return absl::HashOf(hash, request.graph->outputs);
}

class Encoder {
 public:
  Encoder(CallAttempt& attempt, const std::string& name_space, Memory& memory,
          const std::shared_ptr<RegionSocket>& socket)
      : attempt_(attempt),
        request_(attempt.call->request),
        name_space_(name_space),
        memory_(memory),
        socket_(socket) {}

  // `token` is that of the request's graph, if the server keeps it.
  void Write(const std::string& token, v1::Call& out) {
    out.set_tag(attempt_.tag);
    out.set_timeout_micros(MicrosUntil(attempt_.call->deadline));
    switch (request_.verb) {
      case Verb::kRun:
        return WriteRun(token, *out.mutable_run());
      case Verb::kExplain:
        return WriteRun(token, *out.mutable_explain());
      case Verb::kPut:
      case Verb::kPutIfAbsent:
        return WritePut(*out.mutable_put());
      case Verb::kGet:
        return WriteGet(*out.mutable_get());
      case Verb::kDelete:
        out.mutable_remove()->set_name(request_.name);
        return WriteScope(*out.mutable_remove());
    }
  }

 private:
  template <typename Message>
  void WriteScope(Message& out) const {
    if (!name_space_.empty()) out.set_name_space(name_space_);
    for (const auto& [name, version] : request_.options.if_version) {
      v1::VersionGuard& guard = *out.add_if_version();
      guard.set_name(name);
      guard.set_version(version);
    }
  }

  void WriteRun(const std::string& token, v1::RunRequest& out) {
    WriteScope(out);
    token.empty() ? WriteProgram(*request_.graph, out) : WriteKept(*request_.graph, token, out);
    out.set_encoding(v1::ENCODING_RAW);
    for (const auto& [name, operand] : request_.inputs) {
      WriteOperand(name, operand, *out.add_inputs());
    }
    if (request_.verb == Verb::kExplain) return;
    const std::vector<Tensor>& targets = request_.options.out;
    size_t placed = 0;
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!targets[i]) continue;
      // A destination in ordinary memory is described too, so that a mismatch fails before any
      // update is made.
      v1::Tensor& destination = *out.add_destinations();
      destination.set_name(request_.graph->outputs[i]);
      WriteHeader(targets[i], destination);
      if (const AttachedRegion* region = RegionOf(targets[i])) {
        WriteRange(*region, targets[i].bytes(), *destination.mutable_shared());
        ++placed;
      }
    }
    if (placed < request_.graph->outputs.size()) OfferOutputSpace(out);
  }

  void WritePut(v1::PutRequest& out) {
    WriteScope(out);
    out.set_if_absent(request_.verb == Verb::kPutIfAbsent);
    v1::Tensor& tensor = *out.mutable_tensor();
    if (!request_.zeros)
      return WriteOperand(request_.inputs[0].first, request_.inputs[0].second, tensor);
    const auto& [dtype, shape] = *request_.zeros;
    out.set_zeros(true);
    tensor.set_name(request_.name);
    tensor.mutable_dtype()->assign(DTypeName(dtype));
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
  }

  void WriteGet(v1::GetRequest& out) {
    out.set_name_space(name_space_);
    out.set_name(request_.name);
    OfferOutputSpace(out);
  }

  void WriteOperand(const std::string& name, const Operand& operand, v1::Tensor& out) {
    out.set_name(name);
    if (const auto* resident = operand.get_if<Resident>()) return out.set_resident(resident->name);
    if (const auto* plain = operand.get_if<Plain>()) return WritePlain(*plain, out);
    const Tensor& tensor = *operand.get_if<Tensor>();
    WriteHeader(tensor, out);
    const std::span<const std::byte> bytes = tensor.bytes();
    const bool large = bytes.size() >= wire::kSmallestChunked;
    if (bytes.empty() || (large && request_.verb == Verb::kExplain)) return;
    if (large) largest_input_ = std::max(largest_input_, bytes.size());

    if (const AttachedRegion* region = RegionOf(tensor)) {
      WriteRange(*region, bytes, *out.mutable_shared());
    } else if (!large && inline_bytes_ < kMaxInlineBytes) {
      inline_bytes_ += bytes.size();
      out.mutable_raw()->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    } else if (const AttachedRegion* staged = large ? TakeRegion(bytes.size()) : nullptr) {
      const std::span<std::byte> copy = staged->memory->bytes().first(bytes.size());
      std::memcpy(copy.data(), bytes.data(), bytes.size());
      WriteRange(*staged, copy, *out.mutable_shared());
    } else {
      out.set_chunked(true);
      attempt_.upload.Add(bytes, tensor.owner());
    }
    if (out.has_shared() && request_.options.on_upload) request_.options.on_upload(bytes.size());
  }

  template <typename Message>
  void OfferOutputSpace(Message& out) {
    if (socket_ == nullptr) return;
    attempt_.hash = HashOf(request_);
    attempt_.expected_space =
        memory_.RecallOutputSpace(*attempt_.hash).value_or(AlignedSize(largest_input_));
    if (attempt_.expected_space == 0) return;
    if (const AttachedRegion* region = TakeRegion(attempt_.expected_space)) {
      attempt_.output_space = region->memory;
      WriteRange(*region, region->memory->bytes(), *out.mutable_output_space());
    }
  }

  const AttachedRegion* RegionOf(const Tensor& tensor) {
    return UseRegion([&] { return memory_.RegionOf(tensor); });
  }

  const AttachedRegion* TakeRegion(size_t size) {
    return UseRegion([&] { return memory_.regions().Take(size); });
  }

  // Returns null if there is no region or the server refuses it. Shared memory only saves time, so
  // the bytes then use the stream.
  template <typename Source>
  const AttachedRegion* UseRegion(Source source) {
    if (socket_ == nullptr) return nullptr;
    try {
      std::shared_ptr<Region> region = source();
      if (region == nullptr) return nullptr;
      std::string token = region->Token(socket_);
      return &attempt_.regions.emplace_back(AttachedRegion{std::move(region), std::move(token)});
    } catch (const Error&) {
      return nullptr;
    }
  }

  CallAttempt& attempt_;
  const Request& request_;
  const std::string& name_space_;
  Memory& memory_;
  const std::shared_ptr<RegionSocket>& socket_;
  size_t inline_bytes_ = 0;
  size_t largest_input_ = 0;
};

}  // namespace

std::unique_ptr<CallAttempt> Encode(std::shared_ptr<Call> call, uint64_t tag,
                                    const std::string& name_space, Memory& memory,
                                    const std::shared_ptr<RegionSocket>& socket,
                                    KeptPrograms& programs) {
  auto attempt = std::make_unique<CallAttempt>();
  attempt->call = std::move(call);
  attempt->tag = tag;
  attempt->upload.Watch(attempt->call->request.options.on_upload);

  alignas(8) std::array<char, 4096> first_block;
  google::protobuf::Arena arena(first_block.data(), first_block.size());
  auto& message = *google::protobuf::Arena::CreateMessage<v1::StreamRequest>(&arena);
  const Graph* graph = attempt->call->request.graph.get();
  const std::string token =
      graph != nullptr && graph->identity != nullptr ? programs.Find(*graph, message) : "";
  Encoder(*attempt, name_space, memory, socket).Write(token, *message.add_calls());
  attempt->needs_stream =
      message.calls(0).run().keep_program() || message.forget_programs_size() > 0;

  const size_t size = message.ByteSizeLong();
  if (size + (attempt->upload.remaining_bytes() > 0 ? kLaneTagBytes : 0) > wire::kMaxMessageBytes) {
    Fail(Code::kResourceExhausted, "the program and its plain lists take ", base::FormatBytes(size),
         ", and a message holds at most ", base::FormatBytes(wire::kMaxMessageBytes),
         "; a Tensor has no such limit");
  }
  attempt->message.resize(size);
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(attempt->message.data()));
  return attempt;
}

void AnnounceLaneUpload(CallAttempt& attempt) {
  v1::StreamRequest message;
  message.ParseFromString(attempt.message);
  message.mutable_calls(0)->set_lane_tag(attempt.lane_upload->lane_tag());
  message.SerializeToString(&attempt.message);
}

}  // namespace fanfold::internal
