#include "server/rpc/codec/contribution_codec.h"

#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "base/fragments.h"
#include "base/status.h"
#include "server/rounds/collectives/collective.h"
#include "server/rpc/codec/program_codec.h"
#include "server/rpc/codec/tensor_codec.h"
#include "server/runtime/request.h"
#include "server/runtime/tensor_input.h"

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
  if (const int tensors =
          std::max({given.tensors_size(), given.expected_size(), given.ties_size()});
      tensors > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat(
        "a contribution has ", tensors, " tensors, over the limit of ", kMaxRoundTensors));
  }
  if (given.average_size() > kMaxRoundTensors) {
    return absl::ResourceExhaustedError(base::Cat("average has ", given.average_size(),
                                                  " names, over the limit of ", kMaxRoundTensors));
  }
  return absl::OkStatus();
}

absl::Status DecodeFragment(const v1::Contribution& given, Contribution& out) {
  if (given.fragment().size() > base::kMaxFragmentNameBytes)
    return base::Invalid("a fragment's name is limited to ", base::kMaxFragmentNameBytes, " bytes");
  out.fragment = given.fragment();
  out.position = {given.server_index(), std::max(given.server_count(), 1)};
  out.needs_same_model = given.needs_same_model();
  if (given.has_unless_at_step()) out.unless_at_step = given.unless_at_step();
  if (out.position.index >= 0 && out.position.index < out.position.count) return absl::OkStatus();
  return base::Invalid("server_index ", out.position.index, " is not below server_count");
}

absl::Status DecodeStep(const v1::Contribution& given, Contribution& step) {
  const std::string merge = absl::AsciiStrToLower(given.merge());
  step.median = merge == "median";
  if (!step.median && !merge.empty() && merge != "mean")
    return base::Invalid("merge must be mean or median, not ", base::Quote(given.merge()));
  if (given.has_clip_norm()) step.clip_norm = given.clip_norm();
  if (step.clip_norm && !(std::isfinite(*step.clip_norm) && *step.clip_norm > 0))
    return base::Invalid("clip_norm must be finite and above 0, not ", *step.clip_norm);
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
  return absl::OkStatus();
}

// An estimate of the memory that a contribution takes apart from its elements. Many open
// contributions of many small tensors can take as much as a few large ones.
size_t HeaderBytes(const v1::Contribution& given, const Contribution& decoded) {
  constexpr size_t kBytesPerTensor = sizeof(NamedTensor) + 2 * sizeof(kernels::Buffer);
  size_t bytes = sizeof(Contribution) + given.optimizer().size() + given.tree().size() +
                 sizeof(uint32_t) * given.ties_size();
  for (const v1::Attribute& setting : given.optimizer_settings())
    bytes += sizeof(kernels::Attribute) + setting.ByteSizeLong();
  for (const std::string& name : decoded.average) bytes += 2 * (sizeof(std::string) + name.size());
  if (given.compression() != v1::COMPRESSION_NONE)
    bytes += 2 * sizeof(NamedTensor::Encoding) * given.tensors_size();
  for (const auto* tensors : {&given.tensors(), &given.expected()}) {
    for (const v1::Tensor& tensor : *tensors)
      bytes += 2 * (kBytesPerTensor + tensor.name().size() + sizeof(int64_t) * tensor.shape_size());
  }
  return bytes;
}

absl::Status DescribeItem(const v1::Tensor& given, NamedTensor& item) {
  item.name = given.name();
  if (item.name.size() > kMaxNameBytes)
    return base::Invalid("a name is limited to ", kMaxNameBytes, " bytes");
  if (given.has_resident()) return base::Invalid("a resident tensor cannot join a round");
  FANFOLD_ASSIGN_OR_RETURN(item.tensor, DescribeTensor(DecodeTensor(given)));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<NamedTensor>> DescribeItems(
    const google::protobuf::RepeatedPtrField<v1::Tensor>& given, std::string_view what) {
  std::vector<NamedTensor> items;
  items.reserve(given.size());
  for (const v1::Tensor& tensor : given)
    FANFOLD_RETURN_IF_ERROR(
        NameTensor(DescribeItem(tensor, items.emplace_back()), what, tensor.name()));
  return items;
}

absl::Status DecodeCompression(const v1::Contribution& given, Contribution& out) {
  if (given.compression() == v1::COMPRESSION_NONE) return absl::OkStatus();
  if (!v1::Compression_IsValid(given.compression()))
    return base::Invalid("compression ", given.compression(), " is none that this server knows");
  FANFOLD_RETURN_IF_ERROR(out.Compress(static_cast<base::Compression>(given.compression())));
  for (int i = 0; i < given.tensors_size(); ++i) {
    if (out.items[i].encoding != nullptr && DecodeTensor(given.tensors(i)).listed_count() > 0)
      return base::Invalid(out.items[i].Describe(), " is compressed, so it cannot be a typed list");
  }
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
  out.rank = sender.rank;
  out.probe = given.probe();
  out.takes_ties = given.takes_ties();
  out.match = given.match();
  if (given.has_peer()) out.peer = given.peer();
  if (given.has_weight()) out.weight = given.weight();
  out.deadline = DeadlineAfter(now, std::chrono::microseconds(given.timeout_micros()));
  if (collective == nullptr) FANFOLD_RETURN_IF_ERROR(DecodeFragment(given, out));
  if (out.kind == kStep) FANFOLD_RETURN_IF_ERROR(DecodeStep(given, out));
  FANFOLD_ASSIGN_OR_RETURN(kernels::BufferPool::Reservation header,
                           sender.pool.Reserve(HeaderBytes(given, out)));
  out.header_memory = std::make_shared<kernels::BufferPool::Reservation>(std::move(header));

  FANFOLD_ASSIGN_OR_RETURN(out.items, DescribeItems(given.tensors(), "tensor"));
  FANFOLD_ASSIGN_OR_RETURN(out.expected, DescribeItems(given.expected(), "expected tensor"));
  out.tree = given.tree();
  out.ties.assign(given.ties().begin(), given.ties().end());
  FANFOLD_RETURN_IF_ERROR(DecodeCompression(given, out));
  const int world_size = sender.job.config().world_size;
  if (collective != nullptr)
    FANFOLD_RETURN_IF_ERROR(collective->Validate({given.op(), given.root()}, world_size, out));
  FANFOLD_RETURN_IF_ERROR(CheckContribution(out, world_size));
  FANFOLD_RETURN_IF_ERROR(AttachTransports(given, collective, sender, out));
  return out;
}

}  // namespace fanfold::server
