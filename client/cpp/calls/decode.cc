#include <algorithm>

#include "base/shape.h"
#include "client/cpp/calls/call_attempt.h"
#include "client/cpp/calls/outputs.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {
namespace {

Explanation DecodeExplanation(const v1::ExplainResponse& response) {
  Explanation explanation{.folded = ToVector(response.folded()),
                          .dead = ToVector(response.dead()),
                          .peak_bytes = response.peak_bytes(),
                          .text = response.text(),
                          .dot = response.dot()};
  for (const auto& kernel : response.kernels()) {
    explanation.kernels.push_back(
        {kernel.kind(), ToVector(kernel.shape()), ToVector(kernel.nodes()), kernel.summary()});
  }
  return explanation;
}

// Adds the line of the user's code that made the failing node, if one is known.
Error FailureOf(const v1::Reply& reply, const Graph* graph) {
  const size_t node = size_t{reply.failed_node()} - 1;
  const SourceLine source =
      graph != nullptr && node < graph->nodes.size() ? graph->nodes[node].source : SourceLine();
  return {CodeFromWire(reply.code()),
          source.file == nullptr
              ? reply.message()
              : base::Cat(reply.message(), " (at ", source.file, ":", source.line, ")")};
}

class Decoder {
 public:
  Decoder(CallAttempt& attempt, Memory& memory)
      : attempt_(attempt), call_(*attempt.call), memory_(memory) {}

  void ReadRun(const v1::RunResponse& response) {
    const Graph& graph = *call_.request.graph;
    if (response.outputs_size() != graph.outputs.size()) FailMalformed("the wrong outputs");
    Result& result = call_.result;
    result.names = graph.output_names;
    for (const auto& info : response.updated()) result.updated.push_back(DecodeResident(info));
    result.kernel_time = std::chrono::nanoseconds(response.kernel_nanos());
    result.queue_time = std::chrono::nanoseconds(response.queue_nanos());
    result.batch_size = response.batch_size();
    ReadOutputs({response.outputs().data(), graph.outputs.size()});
  }

  void ReadGet(const v1::GetResponse& response) {
    call_.version = response.version();
    const v1::Tensor* tensor = &response.tensor();
    ReadOutputs({&tensor, 1});
  }

 private:
  void ReadOutputs(std::span<const v1::Tensor* const> tensors) {
    size_t placed = 0;
    for (const v1::Tensor* tensor : tensors) placed += tensor->shared().length();
    // A result left in place would keep its whole region out of the pool, so results that fill less
    // than half of the region are copied out.
    in_place_ = attempt_.output_space && placed >= attempt_.output_space->bytes().size() / 2;

    const std::vector<Tensor>& out = call_.request.options.out;
    call_.result.outputs.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      call_.result.outputs.push_back(ReadTensor(*tensors[i], i < out.size() ? out[i] : Tensor()));
    }
    if (attempt_.hash && needed_space_ != attempt_.expected_space) {
      memory_.RememberOutputSpace(*attempt_.hash, needed_space_);
    }
  }

  Tensor ReadTensor(const v1::Tensor& tensor, Tensor target) {
    if (tensor.absent()) return {};
    const DType dtype = OrThrow(base::ParseDType(tensor.dtype()));
    Shape shape = ToVector(tensor.shape());
    const size_t size = OrThrow(base::CheckedByteCount(dtype, shape));
    if (target) RequireFit(target, dtype, shape);

    const std::span<const std::byte> source =
        tensor.has_shared() ? Resolve(tensor.shared()) : std::as_bytes(std::span(tensor.raw()));
    if (!tensor.chunked() && source.size() != size) FailMalformed("bytes that do not fit a shape");
    if (tensor.has_shared() && source.data() == target.bytes().data()) return target;
    if (size >= wire::kSmallestChunked) needed_space_ += AlignedSize(size);
    if (tensor.has_shared() && !target && in_place_) {
      return Tensor::Wrap(dtype, std::move(shape), source.data(), attempt_.output_space);
    }

    if (!target) target = memory_.Allocate(dtype, std::move(shape));
    if (tensor.chunked()) {
      attempt_.download.Expect(target.bytes());
    } else {
      std::copy_n(source.data(), size, target.bytes().data());
    }
    return target;
  }

  std::span<const std::byte> Resolve(const v1::SharedRange& range) const {
    const auto region = std::ranges::find(attempt_.regions, range.region(), &AttachedRegion::token);
    if (region == attempt_.regions.end()) FailMalformed("an unknown region");
    const std::span<const std::byte> bytes = region->memory->bytes();
    if (range.offset() > bytes.size() || range.length() > bytes.size() - range.offset()) {
      FailMalformed("a range outside its region");
    }
    return bytes.subspan(range.offset(), range.length());
  }

  CallAttempt& attempt_;
  Call& call_;
  Memory& memory_;
  bool in_place_ = false;
  size_t needed_space_ = 0;
};

}  // namespace

void Decode(const v1::Reply& reply, CallAttempt& attempt, Memory& memory, KeptPrograms& programs) {
  Call& call = *attempt.call;
  if (reply.code() != 0) throw FailureOf(reply, call.request.graph.get());
  switch (call.request.verb) {
    case Request::Verb::kRun:
      if (!reply.run().kept_program().empty())
        programs.Add(*call.request.graph, reply.run().kept_program());
      return Decoder(attempt, memory).ReadRun(reply.run());
    case Request::Verb::kGet:
      return Decoder(attempt, memory).ReadGet(reply.get());
    case Request::Verb::kExplain:
      call.explanation = std::make_unique<Explanation>(DecodeExplanation(reply.explain()));
      return;
    case Request::Verb::kPut:
    case Request::Verb::kPutIfAbsent:
      call.result.updated = {DecodeResident(reply.put().info())};
      call.stored = reply.put().stored();
      return;
    case Request::Verb::kDelete:
      return;
  }
}

}  // namespace fanfold::internal
