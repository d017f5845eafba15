#include "server/rpc/codec/transport_codec.h"

#include "base/status.h"
#include "server/rpc/codec/tensor_codec.h"
#include "server/runtime/tensor_input.h"
#include "server/transport/inline_source.h"
#include "server/transport/mixed_source.h"
#include "server/transport/pipe_transport.h"
#include "server/transport/region_transport.h"
#include "server/transport/send_policy.h"
#include "server/transport/stream_sink.h"

namespace fanfold::server {
namespace {

// As NameTensor, and says why the size that the message expects is not that of the item's shape.
absl::Status NameItem(const absl::Status& status, std::string_view what, const NamedTensor& item) {
  if (status.ok() || item.encoding == nullptr) return NameTensor(status, what, item.name);
  return base::Annotate(status, base::Cat(what, " ", item.Describe(), ", compressed as ",
                                          CompressionName(item.encoding->format)));
}

// This server's stripes of each tensor that the contribution gives, or expects.
std::vector<base::TensorStripes> StripesOf(std::span<const NamedTensor> items,
                                           std::span<const int> parts, const JobConfig& config) {
  std::vector<base::TensorStripes> stripes;
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t count = items.size() / parts.size();
    std::ranges::copy(config.StripesOf(items.subspan(i * count, count), parts[i]),
                      std::back_inserter(stripes));
  }
  return stripes;
}

bool HasElements(const v1::Tensor& tensor) { return DecodeTensor(tensor).has_elements(); }

// The memory of a tensor that lies in the message or in a region.
absl::StatusOr<kernels::Buffer> ReadElements(const v1::Tensor& given, kernels::Tensor layout,
                                             const ContributionSender& sender) {
  FANFOLD_RETURN_IF_ERROR(
      ReceiveTensor(DecodeTensor(given), layout, nullptr, sender.pool, sender.regions));
  return std::move(layout.data);
}

// A message holds only this server's stripes of a tensor, which are `bytes` in all.
absl::StatusOr<kernels::Buffer> ReadInline(const v1::Tensor& given, const kernels::Tensor& whole,
                                           int64_t bytes, const ContributionSender& sender) {
  if (bytes == whole.byte_count()) return ReadElements(given, whole, sender);
  absl::StatusOr<kernels::Buffer> stripes =
      ReadElements(given, {whole.dtype, {bytes / ElementBytes(whole.dtype)}}, sender);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(stripes.status(), "this server's stripes"));
  return stripes;
}

// Each tensor may travel in its own way. Without `has_input`, only chunked tensors have elements.
absl::StatusOr<std::shared_ptr<SliceSource>> MakeSource(const v1::Contribution& given,
                                                        const Contribution& decoded, bool has_input,
                                                        const ContributionSender& sender) {
  const std::vector<NamedTensor>& items = decoded.items;
  enum SourceKind : uint8_t { kInline, kRegion, kChunked, kSourceKindCount };
  std::vector<SourceKind> kinds(items.size(), kInline);
  std::vector<kernels::Buffer> inline_tensors(items.size()), region_tensors(items.size());
  std::vector<base::TensorStripes> chunked =
      StripesOf(items, decoded.parts.given, sender.job.config());
  for (int i = 0; i < given.tensors_size(); ++i) {
    const v1::Tensor& tensor = given.tensors(i);
    const bool tied = IsTied(decoded.ties, i);
    if (tied && HasElements(tensor))
      return base::Invalid(items[i].Describe(), " is tied, so it can have no elements");
    if (tensor.chunked()) {
      kinds[i] = kChunked;
      continue;
    }
    const int64_t own_bytes = std::exchange(chunked[i], NoStripes()).bytes();
    if (!has_input || tied) continue;
    if (tensor.has_shared()) kinds[i] = kRegion;
    absl::StatusOr<kernels::Buffer> elements =
        kinds[i] == kRegion ? ReadElements(tensor, items[i].tensor, sender)
                            : ReadInline(tensor, items[i].tensor, own_bytes, sender);
    FANFOLD_RETURN_IF_ERROR(NameItem(elements.status(), "tensor", items[i]));
    (kinds[i] == kRegion ? region_tensors : inline_tensors)[i] = *std::move(elements);
  }

  const auto used = [&](SourceKind kind) { return std::ranges::find(kinds, kind) != kinds.end(); };
  std::array<std::shared_ptr<SliceSource>, kSourceKindCount> sources;
  sources[kInline] = std::make_shared<InlineSource>(std::move(inline_tensors));
  if (used(kRegion)) {
    sources[kRegion] = std::make_shared<RegionSource>(std::move(region_tensors), sender.metrics);
  }
  if (used(kChunked) && !given.ring().empty()) {
    FANFOLD_ASSIGN_OR_RETURN(std::shared_ptr<ShmPipe> pipe, sender.regions.FindPipe(given.ring()));
    FANFOLD_ASSIGN_OR_RETURN(
        sources[kChunked], sender.pipes->Expect(given.tag(), std::move(pipe), std::move(chunked)));
  } else if (used(kChunked)) {
    sources[kChunked] =
        given.lane_tag() != 0
            ? sender.lanes->Expect(given.tag(), given.lane_tag(), std::move(chunked))
            : sender.chunks.Expect(given.tag(), decoded.kind == kSend, std::move(chunked));
  }
  if (!used(kRegion) && !used(kChunked)) return sources[kInline];
  std::vector<std::shared_ptr<SliceSource>> by_item;
  by_item.reserve(kinds.size());
  for (const SourceKind kind : kinds) by_item.push_back(sources[kind]);
  return CombineSources(std::move(by_item));
}

absl::StatusOr<kernels::Buffer> FindDestination(const v1::Tensor& given, kernels::Tensor result,
                                                const ContributionSender& sender) {
  if (!given.has_shared()) return base::Invalid("it must lie in shared memory");
  FANFOLD_RETURN_IF_ERROR(base::CheckedElementCount(result.shape).status());
  return ReadElements(given, std::move(result), sender);
}

std::shared_ptr<SliceSink> MakeStreamedSink(uint64_t tag, const ContributionSender& sender) {
  std::shared_ptr<SliceSink> on_stream = MakeStreamSink(
      sender.queue, tag, WindowBytes(sender.job.config(), sender.pool.limit_bytes()));
  if (sender.lanes == nullptr) return on_stream;
  return sender.lanes->MakeSink(tag, std::move(on_stream));
}

absl::StatusOr<std::shared_ptr<SliceSink>> MakeRegionSink(const v1::Contribution& given,
                                                          std::span<const NamedTensor> results,
                                                          const ContributionSender& sender) {
  if (given.destinations_size() != results.size())
    return base::Invalid("there are ", given.destinations_size(), " destinations for ",
                         results.size(), " tensors");
  std::vector<kernels::Buffer> places;
  for (int i = 0; i < given.destinations_size(); ++i) {
    absl::StatusOr<kernels::Buffer> memory =
        FindDestination(given.destinations(i), results[i].tensor, sender);
    FANFOLD_RETURN_IF_ERROR(NameItem(memory.status(), "destination", results[i]));
    places.push_back(*std::move(memory));
  }
  return std::make_shared<RegionSink>(std::move(places), sender.queue, given.tag(), sender.metrics);
}

absl::Status AttachPipes(const v1::Contribution& given, const Collective* collective,
                         const ContributionSender& sender, Contribution& out) {
  const JobConfig& config = sender.job.config();
  if (!given.destinations().empty() || std::ranges::any_of(given.tensors(), HasElements))
    return base::Invalid("a contribution with a ring can have no elements and no destinations");
  FANFOLD_ASSIGN_OR_RETURN(std::shared_ptr<ShmPipe> pipe, sender.regions.FindPipe(given.ring()));
  const bool in_place = given.result_ring().empty();
  if (collective == nullptr || (in_place && out.kind != kAllReduce))
    return base::Invalid("in a strict job, a ring by itself serves only an all_reduce");
  if (out.compression != base::Compression::kNone)
    return base::Invalid("in a strict job, a contribution with a ring cannot be compressed");
  if (given.result_ring() == given.ring())
    return base::Invalid("the result_ring must not be the ring");

  const std::vector<base::TensorStripes> inputs = StripesOf(out.items, out.parts.given, config);
  if (collective->HasInput(out)) {
    int64_t stripes = 0;
    for (const base::TensorStripes& tensor : inputs) stripes += tensor.count();
    const auto transport = std::make_shared<PipeTransport>(std::move(pipe), stripes, sender.queue,
                                                           given.tag(), sender.metrics);
    out.source = transport;
    out.sink = transport;
  } else {
    out.source = std::make_shared<InlineSource>(std::vector<kernels::Buffer>(out.items.size()));
  }
  if (in_place) return absl::OkStatus();

  FANFOLD_ASSIGN_OR_RETURN(pipe, sender.regions.FindPipe(given.result_ring()));
  const int64_t bytes = collective->has_parts()
                            ? TotalBytes(StripesOf(out.expected, out.parts.received, config))
                            : TotalBytes(inputs) * collective->result_rows(config.world_size);
  out.sink = MakePipeSink(std::move(pipe), bytes, sender.job.ResumeCallback(), sender.queue,
                          given.tag(), sender.metrics);
  return absl::OkStatus();
}

// Half an upload must never count, so an elastic job reads no tensor in a worker's own memory.
absl::Status AttachToElastic(const v1::Contribution& given, const ContributionSender& sender,
                             Contribution& out) {
  if (!given.destinations().empty() ||
      std::ranges::any_of(given.tensors(), &v1::Tensor::has_shared))
    return base::Invalid("elastic rounds use shared memory only through rings");
  if (!given.ring().empty() && given.lane_tag() != 0)
    return base::Invalid("a contribution with a ring can have no lane_tag");
  FANFOLD_ASSIGN_OR_RETURN(out.source, MakeSource(given, out, /*has_input=*/true, sender));
  out.sink = MakeStreamedSink(given.tag(), sender);
  if (given.result_ring().empty()) return absl::OkStatus();
  FANFOLD_ASSIGN_OR_RETURN(std::shared_ptr<ShmPipe> pipe,
                           sender.regions.FindPipe(given.result_ring()));
  FANFOLD_ASSIGN_OR_RETURN(out.sink,
                           sender.pipes->MakeSink(given.tag(), std::move(pipe), out.sink));
  return absl::OkStatus();
}

absl::Status AttachToProbe(const v1::Contribution& given, const ContributionSender& sender,
                           Contribution& out) {
  if (sender.job.config().elastic()) return base::Invalid("a probe is for a strict job");
  if (!given.destinations().empty() || !given.ring().empty() ||
      std::ranges::any_of(given.tensors(), HasElements))
    return base::Invalid("a probe can have no elements, no destinations and no ring");
  out.source = std::make_shared<InlineSource>(std::vector<kernels::Buffer>());
  out.sink = MakeStreamedSink(given.tag(), sender);
  return absl::OkStatus();
}

}  // namespace

absl::Status NameTensor(const absl::Status& status, std::string_view what,
                        const std::string& name) {
  if (status.ok()) return status;
  return base::Annotate(status, base::Cat(what, name.empty() ? "" : " " + base::Quote(name)));
}

absl::Status AttachTransports(const v1::Contribution& given, const Collective* collective,
                              const ContributionSender& sender, Contribution& out) {
  const JobConfig& config = sender.job.config();
  if (given.probe()) return AttachToProbe(given, sender, out);
  if (config.elastic()) return AttachToElastic(given, sender, out);
  if (!out.ties.empty()) return base::Invalid("in a strict job, ties is only for a probe");
  if (!given.ring().empty()) return AttachPipes(given, collective, sender, out);
  if (!given.result_ring().empty()) return base::Invalid("a result_ring needs a ring");
  const bool has_input = collective == nullptr || collective->HasInput(out);
  FANFOLD_ASSIGN_OR_RETURN(out.source, MakeSource(given, out, has_input, sender));
  if (given.destinations().empty()) {
    out.sink = MakeStreamedSink(given.tag(), sender);
  } else {
    const std::vector<NamedTensor> results =
        collective != nullptr ? collective->Results(out, config.world_size) : out.items;
    FANFOLD_ASSIGN_OR_RETURN(out.sink, MakeRegionSink(given, results, sender));
  }
  return absl::OkStatus();
}

}  // namespace fanfold::server
