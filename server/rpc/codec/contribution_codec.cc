#include "server/rpc/codec/contribution_codec.h"

#include <set>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/rounds/collectives/collective.h"
#include "server/rpc/codec/program_codec.h"
#include "server/rpc/codec/tensor_codec.h"
#include "server/runtime/request.h"
#include "server/runtime/tensor_input.h"
#include "server/transport/inline_source.h"
#include "server/transport/mixed_source.h"
#include "server/transport/pipe_transport.h"
#include "server/transport/region_transport.h"
#include "server/transport/send_policy.h"
#include "server/transport/stream_sink.h"

namespace fanfold::server {
namespace {

constexpr int kMaxRoundTensors = 65536;

// The kinds of round that are not collectives.
std::optional<RoundKind> FindElasticKind(int number) {
  for (const RoundKind kind : {kInit, kLatest, kStep}) {
    if (kind.number == number) return kind;
  }
  return std::nullopt;
}

absl::Status CheckLimits(const v1::Contribution& given) {
  if (given.timeout_micros() < 0) return base::Invalid("timeout_micros is negative");
  if (given.tensors_size() > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat("a contribution has ", given.tensors_size(),
                                                  " tensors, over the limit of ",
                                                  kMaxRoundTensors));
  }
  if (given.average_size() > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat("average has ", given.average_size(),
                                                  " names, over the limit of ", kMaxRoundTensors));
  }
  if (!given.destinations().empty() && given.destinations_size() != given.tensors_size())
    return base::Invalid("there are ", given.destinations_size(), " destinations for ",
                         given.tensors_size(), " tensors");
  return absl::OkStatus();
}

void DecodeStep(const v1::Contribution& given, Contribution& step) {
  step.op = ReduceOp::kMean;
  step.weights_epoch = given.weights_epoch();
  step.held_version = given.held_version();
  step.optimizer.op = absl::AsciiStrToLower(given.optimizer());
  for (const v1::Attribute& setting : given.optimizer_settings()) {
    kernels::Attribute& attribute =
        step.optimizer.attributes.emplace_back(DecodeAttribute(setting));
    // Workers that give 1 and 1.0 must agree.
    if (setting.has_integer()) attribute.value = static_cast<double>(setting.integer());
  }
  std::ranges::stable_sort(step.optimizer.attributes, {}, &kernels::Attribute::name);
  const std::set<std::string> average(given.average().begin(), given.average().end());
  step.average.assign(average.begin(), average.end());
}

// An estimate of the memory that a contribution takes apart from its elements. Many open
// contributions of many small tensors can take as much as a few large ones.
size_t HeaderBytes(const v1::Contribution& given, const Contribution& decoded) {
  constexpr size_t kBytesPerTensor = sizeof(NamedTensor) + 2 * sizeof(kernels::Buffer);
  size_t bytes = sizeof(Contribution) + given.optimizer().size();
  for (const v1::Attribute& setting : given.optimizer_settings())
    bytes += sizeof(kernels::Attribute) + setting.ByteSizeLong();
  for (const std::string& name : decoded.average) bytes += 2 * (sizeof(std::string) + name.size());
  if (given.compression() != v1::COMPRESSION_NONE)
    bytes += 2 * sizeof(NamedTensor::Encoding) * given.tensors_size();
  for (const v1::Tensor& tensor : given.tensors())
    bytes += 2 * (kBytesPerTensor + tensor.name().size() + sizeof(int64_t) * tensor.shape_size());
  return bytes;
}

// Puts `what` and the tensor's name before an error's message.
absl::Status NameTensor(const absl::Status& status, std::string_view what,
                        const std::string& name) {
  if (status.ok()) return status;
  return base::Annotate(status, base::Cat(what, name.empty() ? "" : " " + base::Quote(name)));
}

// As above, and says why the size that the message expects is not that of the item's shape.
absl::Status NameTensor(const absl::Status& status, std::string_view what,
                        const NamedTensor& item) {
  if (status.ok() || item.encoding == nullptr) return NameTensor(status, what, item.name);
  return base::Annotate(status, base::Cat(what, " ", item.Describe(), ", compressed as ",
                                          CompressionName(item.encoding->format)));
}

absl::Status DescribeItem(const v1::Tensor& given, NamedTensor& item) {
  item.name = given.name();
  if (item.name.size() > kMaxNameBytes)
    return base::Invalid("a name is limited to ", kMaxNameBytes, " bytes");
  if (given.has_resident()) return base::Invalid("a resident tensor cannot join a round");
  FANFOLD_ASSIGN_OR_RETURN(item.tensor, DescribeTensor(DecodeTensor(given)));
  return absl::OkStatus();
}

absl::Status DecodeCompression(const v1::Contribution& given, Contribution& out) {
  if (given.compression() == v1::COMPRESSION_NONE) return absl::OkStatus();
  if (!v1::Compression_IsValid(given.compression()))
    return base::Invalid("compression ", given.compression(), " is none that this server knows");
  if (!given.ring().empty())
    return base::Invalid("a contribution with a ring cannot be compressed");
  FANFOLD_RETURN_IF_ERROR(out.Compress(static_cast<base::Compression>(given.compression())));
  for (int i = 0; i < given.tensors_size(); ++i) {
    if (out.items[i].encoding != nullptr && DecodeTensor(given.tensors(i)).listed_count() > 0)
      return base::Invalid(out.items[i].Describe(), " is compressed, so it cannot be a typed list");
  }
  return absl::OkStatus();
}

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
                                                        std::span<const NamedTensor> items,
                                                        bool has_input,
                                                        const ContributionSender& sender) {
  enum SourceKind : uint8_t { kInline, kRegion, kChunked, kSourceKindCount };
  std::vector<SourceKind> kinds(items.size(), kInline);
  std::vector<kernels::Buffer> inline_tensors(items.size()), region_tensors(items.size());
  std::vector<base::TensorStripes> chunked = sender.config.StripesOf(items);
  for (int i = 0; i < given.tensors_size(); ++i) {
    const v1::Tensor& tensor = given.tensors(i);
    if (tensor.chunked()) {
      kinds[i] = kChunked;
      continue;
    }
    const int64_t own_bytes = std::exchange(chunked[i], NoStripes()).bytes();
    if (!has_input) continue;
    if (tensor.has_shared()) kinds[i] = kRegion;
    absl::StatusOr<kernels::Buffer> elements =
        kinds[i] == kRegion ? ReadElements(tensor, items[i].tensor, sender)
                            : ReadInline(tensor, items[i].tensor, own_bytes, sender);
    FANFOLD_RETURN_IF_ERROR(NameTensor(elements.status(), "tensor", items[i]));
    (kinds[i] == kRegion ? region_tensors : inline_tensors)[i] = *std::move(elements);
  }

  const auto used = [&](SourceKind kind) { return std::ranges::find(kinds, kind) != kinds.end(); };
  std::array<std::shared_ptr<SliceSource>, kSourceKindCount> sources;
  sources[kInline] = std::make_shared<InlineSource>(std::move(inline_tensors));
  if (used(kRegion)) {
    sources[kRegion] = std::make_shared<RegionSource>(std::move(region_tensors), sender.metrics);
  }
  if (used(kChunked)) {
    sources[kChunked] =
        given.lane_tag() != 0
            ? sender.lanes->Expect(given.tag(), given.lane_tag(), std::move(chunked))
            : sender.chunks.Expect(given.tag(), std::move(chunked));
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

// `collective` is null for the kinds that only elastic jobs have.
absl::StatusOr<std::shared_ptr<SliceSink>> MakeSink(const v1::Contribution& given,
                                                    const Contribution& decoded,
                                                    const Collective* collective,
                                                    const ContributionSender& sender) {
  const JobConfig& config = sender.config;
  if (given.destinations().empty()) {
    std::shared_ptr<SliceSink> on_stream =
        MakeStreamSink(sender.queue, given.tag(), WindowBytes(config, sender.pool.limit_bytes()));
    if (sender.lanes == nullptr) return on_stream;
    return sender.lanes->MakeSink(given.tag(), std::move(on_stream));
  }
  std::vector<kernels::Buffer> results;
  for (int i = 0; i < given.destinations_size(); ++i) {
    kernels::Tensor result = decoded.items[i].tensor;
    if (collective != nullptr)
      result.shape = collective->ResultShape(decoded, i, sender.rank, config.world_size);
    absl::StatusOr<kernels::Buffer> memory =
        FindDestination(given.destinations(i), std::move(result), sender);
    FANFOLD_RETURN_IF_ERROR(NameTensor(memory.status(), "destination", decoded.items[i]));
    results.push_back(*std::move(memory));
  }
  return std::make_shared<RegionSink>(std::move(results), sender.queue, given.tag(),
                                      sender.metrics);
}

absl::Status AttachPipe(const v1::Contribution& given, const ContributionSender& sender,
                        Contribution& out) {
  const auto has_elements = [](const v1::Tensor& tensor) {
    return DecodeTensor(tensor).has_elements();
  };
  if (!given.destinations().empty() || std::ranges::any_of(given.tensors(), has_elements))
    return base::Invalid("a contribution with a ring can have no elements and no destinations");
  FANFOLD_ASSIGN_OR_RETURN(std::shared_ptr<ShmPipe> pipe, sender.regions.FindPipe(given.ring()));
  if (sender.config.elastic() || out.kind != kAllReduce)
    return base::Invalid("a ring serves only the all_reduce of a strict job");
  const auto transport =
      std::make_shared<PipeTransport>(std::move(pipe), sender.queue, given.tag(), sender.metrics);
  out.source = transport;
  out.sink = transport;
  return absl::OkStatus();
}

absl::Status AttachTransports(const v1::Contribution& given, const Collective* collective,
                              const ContributionSender& sender, Contribution& out) {
  if (!given.ring().empty()) return AttachPipe(given, sender, out);
  const bool has_input = collective == nullptr || collective->HasInput(out, sender.rank);
  FANFOLD_ASSIGN_OR_RETURN(out.source, MakeSource(given, out.items, has_input, sender));
  FANFOLD_ASSIGN_OR_RETURN(out.sink, MakeSink(given, out, collective, sender));
  if (sender.config.elastic() &&
      (out.sink->in_place() || std::ranges::any_of(given.tensors(), &v1::Tensor::has_shared)))
    return base::Invalid("elastic rounds do not use shared memory");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Contribution> DecodeContribution(const v1::Contribution& given,
                                                const ContributionSender& sender,
                                                Clock::time_point now) {
  const Collective* collective = FindCollective(given.kind());
  const std::optional<RoundKind> kind =
      collective != nullptr ? collective->kind() : FindElasticKind(given.kind());
  if (!kind) return base::Invalid("the contribution is of no kind that this server knows");
  FANFOLD_RETURN_IF_ERROR(CheckLimits(given));

  Contribution out{.tag = given.tag(), .kind = *kind, .key = given.key()};
  if (given.has_weight()) out.weight = given.weight();
  out.deadline = DeadlineAfter(now, std::chrono::microseconds(given.timeout_micros()));
  if (out.kind == kStep) DecodeStep(given, out);
  FANFOLD_ASSIGN_OR_RETURN(kernels::BufferPool::Reservation header,
                           sender.pool.Reserve(HeaderBytes(given, out)));
  out.header_memory = std::make_shared<kernels::BufferPool::Reservation>(std::move(header));

  out.items.reserve(given.tensors_size());
  for (const v1::Tensor& tensor : given.tensors()) {
    FANFOLD_RETURN_IF_ERROR(
        NameTensor(DescribeItem(tensor, out.items.emplace_back()), "tensor", tensor.name()));
  }
  FANFOLD_RETURN_IF_ERROR(DecodeCompression(given, out));
  const int world_size = sender.config.world_size;
  if (collective != nullptr)
    FANFOLD_RETURN_IF_ERROR(collective->Validate({given.op(), given.root()}, world_size, out));
  FANFOLD_RETURN_IF_ERROR(CheckContribution(out, world_size));
  FANFOLD_RETURN_IF_ERROR(AttachTransports(given, collective, sender, out));
  return out;
}

}  // namespace fanfold::server
