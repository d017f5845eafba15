#include "server/rounds/weights/weights.h"

#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/weights/finite.h"
#include "server/rounds/weights/weights_access.h"

namespace fanfold::server {
namespace {

// A float delta may be narrower than the dtype that its weight computes in, but not wider.
bool DeltaFits(const kernels::Tensor& delta, const kernels::Tensor& weight) {
  if (delta.shape != weight.shape) return false;
  if (!IsFloat(delta.dtype) || !IsFloat(weight.dtype)) return delta.dtype == weight.dtype;
  return ElementBytes(delta.dtype) <= ElementBytes(kernels::ComputeDType(weight.dtype));
}

absl::Status CheckNoNan(const NamedTensor& weight) {
  const int64_t size = AllFinite(weight.tensor) ? 0 : weight.tensor.size();
  for (int64_t i = 0; i < size; ++i) {
    if (std::isnan(ElementAt(weight.tensor, i))) {
      return base::Invalid("init set no weights, since element ", i, " of ", weight.Describe(),
                           " is NaN");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<kernels::Tensor> Integers(kernels::BufferPool& pool, kernels::Shape shape,
                                         const std::vector<uint64_t>& values) {
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor tensor,
                           pool.AllocateTensor(DType::kInt64, std::move(shape)));
  std::ranges::copy(values, tensor.elements<uint64_t>().begin());
  return tensor;
}

absl::Status SetIntegers(WeightsAccess& access, std::string_view name, kernels::BufferPool& pool,
                         kernels::Shape shape, const std::vector<uint64_t>& values) {
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor tensor, Integers(pool, std::move(shape), values));
  access.Replace(name, std::move(tensor));
  return absl::OkStatus();
}

constexpr int64_t kLastRoundColumns = 3;

absl::Status WriteLastRound(std::span<const Counted> counted, kernels::BufferPool& pool,
                            WeightsAccess& access) {
  std::vector<uint64_t> rows;
  for (const Counted& one : counted)
    rows.insert(rows.end(), {static_cast<uint64_t>(one.rank), one.worker_id, one.tag});
  return SetIntegers(access, kLastRoundName, pool, {std::ssize(counted), kLastRoundColumns}, rows);
}

absl::Status ReadLastRound(const WeightsAccess& access, uint64_t worker_id, RoundOutput& output) {
  const kernels::Tensor* found = access.Find(kLastRoundName);
  if (found == nullptr) return absl::OkStatus();
  FANFOLD_ASSIGN_OR_RETURN(
      const kernels::Tensor table,
      access.Read(kLastRoundName,
                  {DType::kInt64, {found->size() / kLastRoundColumns, kLastRoundColumns}}));
  for (auto row = table.elements<uint64_t>(); !row.empty(); row = row.subspan(kLastRoundColumns)) {
    output.contributors.push_back(static_cast<int>(row[0]));
    if (worker_id != 0 && row[1] == worker_id) output.counted_tag = row[2];
  }
  return absl::OkStatus();
}

absl::StatusOr<RoundOutput> ReadLatest(const WeightsAccess& access,
                                       std::optional<uint64_t> unless_at_step, uint64_t epoch) {
  RoundOutput output;
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  if (output.step == unless_at_step) return output;
  output.weights_version = access.WeightsVersion(epoch);
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  return output;
}

// Puts the encoded differences in the place of their weights, which are sorted by name.
std::vector<NamedTensor> WithDifferences(std::vector<NamedTensor> weights,
                                         std::span<const WeightUpdate> updates) {
  for (const WeightUpdate& update : updates) {
    const NamedTensor& difference = update.difference;
    if (difference.encoding != nullptr)
      *std::ranges::lower_bound(weights, difference.name, {}, &NamedTensor::name) = difference;
  }
  return weights;
}

absl::Status CheckStepFits(const WeightsAccess& access, const Contribution& deltas) {
  FANFOLD_ASSIGN_OR_RETURN(const uint64_t step, access.Step());
  if (deltas.key != step) {
    const std::string message = base::Cat(
        "the key is ", deltas.key, ", but the weights are at step ", step, "; latest gives them");
    return deltas.key < step ? absl::OutOfRangeError(message)
                             : absl::FailedPreconditionError(message);
  }
  std::map<std::string, NamedTensor> unmatched = access.WeightsByName();
  for (const std::string& name : deltas.average) {
    if (!unmatched.contains(name))
      return base::Invalid("average names ", base::Quote(name), ", which is not among the weights");
  }
  for (const NamedTensor& item : deltas.items) {
    const auto weight = unmatched.extract(item.name);
    if (!weight)
      return base::Invalid(item.Describe(), item.name.empty() ? ", which has no name," : "",
                           " is not among the weights");
    const kernels::Tensor& tensor = weight.mapped().tensor;
    if (!DeltaFits(item.layout(), tensor))
      return base::Invalid(item.Describe(), " does not match the weight ",
                           weight.mapped().Describe());
    if (tensor.dtype == DType::kBool)
      return base::Invalid(item.Describe(), " cannot take a step; leave it out");
  }
  for (const auto& [name, weight] : unmatched) {
    if (IsFloat(weight.tensor.dtype))
      return base::Invalid("nothing was given for the weight ", weight.Describe());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckOptimizer(const kernels::Node& optimizer, JobContext& context) {
  if (!IsAdam(optimizer) && optimizer.op != "apply_sgd")
    return base::Invalid("the optimizer must be apply_sgd or apply_adam, not ",
                         base::Quote(optimizer.op));
  const size_t operands = 1 + StatePrefixes(optimizer).size() + (IsAdam(optimizer) ? 1 : 0);
  for (const auto& [name, value] : optimizer.attributes) {
    if (operands == 1 && name == "nesterov" && value == kernels::Attribute::Value(true))
      return base::Invalid("nesterov needs a momentum above 0");
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor zero, Integers(context.pool, {}, {0}));
  std::vector<Arithmetic::Change> state(operands, {zero.data});
  return context.arithmetic.Update(optimizer, DType::kFloat64, 1, zero.data, state);
}

Weights::Weights(JobContext& context, const Key& job, std::string_view fragment, const Run& run)
    : context_(context), prefix_(FragmentPrefix(job, fragment)), run_(run) {}

absl::Status Weights::CheckWanted() const {
  return run_.over != nullptr && *run_.over ? absl::AbortedError("it has ended") : absl::OkStatus();
}

absl::StatusOr<RoundOutput> Weights::Latest(std::optional<uint64_t> unless_at_step) const {
  return ReadLatest(WeightsAccess(context_, prefix_, false), unless_at_step, run_.epoch);
}

absl::StatusOr<RoundOutput> Weights::LatestAfterRestart(uint64_t key, uint64_t worker_id) const {
  const WeightsAccess access(context_, prefix_, false);
  FANFOLD_ASSIGN_OR_RETURN(RoundOutput output, ReadLatest(access, key, run_.epoch));
  if (output.step == key + 1) FANFOLD_RETURN_IF_ERROR(ReadLastRound(access, worker_id, output));
  return output;
}

absl::StatusOr<std::optional<Weights::Comparison>> Weights::Compare(
    const Contribution& initial) const {
  constexpr size_t kMostNamed = 8;
  const WeightsAccess access(context_, prefix_, false);
  if (access.Find(kStepName) == nullptr) return std::nullopt;
  FANFOLD_ASSIGN_OR_RETURN(const uint64_t step, access.Step());
  std::map<std::string, NamedTensor> unmatched = access.WeightsByName();
  std::vector<std::string> differences;
  for (const NamedTensor& item : initial.items) {
    const auto weight = unmatched.extract(item.name);
    if (!weight) {
      differences.push_back(base::Cat("the job lacks ", item.Describe()));
    } else if (!item.HasLayoutOf(weight.mapped())) {
      differences.push_back(base::Cat("init has ", item.Describe(), " where the job has ",
                                      weight.mapped().Describe()));
    }
  }
  for (const auto& [name, weight] : unmatched)
    differences.push_back(base::Cat("init lacks ", weight.Describe()));
  if (const size_t count = differences.size(); count > kMostNamed) {
    differences.resize(kMostNamed);
    differences.push_back(base::Cat("and ", count - kMostNamed, " more"));
  }
  return Comparison{step, absl::StrJoin(differences, "; ")};
}

// The weights are saved even if the job is not durable, so that a crash leaves the workers a step
// to go on from.
absl::StatusOr<bool> Weights::Init(const Contribution& initial) const {
  std::vector<std::string> names;
  for (const NamedTensor& item : initial.items) {
    if (prefix_.name.size() + kVelocityPrefix.size() + item.name.size() > kMaxNameBytes) {
      return base::Invalid("with the job's, the name ", base::Quote(item.name),
                           " passes the limit of ", kMaxNameBytes, " bytes");
    }
    names.push_back(base::Cat(kWeightsPrefix, item.name));
  }
  names.insert(names.end(), {std::string(kStepName), std::string(kPositionName)});
  WeightsAccess access(context_, prefix_, true, names);
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  if (access.Find(kStepName) != nullptr) return false;
  for (const NamedTensor& item : initial.items) FANFOLD_RETURN_IF_ERROR(CheckNoNan(item));
  if (access.EraseFragment() && !initial.may_delete) {
    return absl::PermissionDeniedError(base::Cat("init would replace the resident tensors under ",
                                                 base::Quote(prefix_.name),
                                                 ", and this token has role=worker"));
  }
  FANFOLD_RETURN_IF_ERROR(SetIntegers(access, kStepName, context_.pool, {}, {0}));
  if (const auto [index, count] = initial.position; !initial.fragment.empty()) {
    FANFOLD_RETURN_IF_ERROR(
        SetIntegers(access, kPositionName, context_.pool, {2},
                    {static_cast<uint64_t>(index), static_cast<uint64_t>(count)}));
  }
  for (size_t i = 0; i < initial.items.size(); ++i)
    access.Replace(names[i], initial.items[i].tensor);
  FANFOLD_RETURN_IF_ERROR(access.SaveAndCommit(run_.durable));
  return true;
}

absl::Status Weights::CheckStep(const Contribution& step) const {
  return CheckStepFits(WeightsAccess(context_, prefix_, false), step);
}

absl::StatusOr<RoundOutput> Weights::Step(const Contribution& step, MergedTensors& deltas,
                                          std::span<const Counted> counted) const {
  kernels::BufferPool& pool = context_.pool;
  const bool compressed = step.compression != base::Compression::kNone;
  std::vector<std::string> names = {std::string(kAdamStepName), std::string(kLastRoundName)};
  for (const NamedTensor& item : step.items) {
    names.push_back(base::Cat(kMasterPrefix, item.name));
    if (compressed) names.push_back(base::Cat(kSentPrefix, item.name));
    for (std::string_view prefix : StatePrefixes(step, item))
      names.push_back(base::Cat(prefix, item.name));
  }
  WeightsAccess access(context_, prefix_, true, names);
  FANFOLD_RETURN_IF_ERROR(CheckStepFits(access, step));

  std::vector<WeightUpdate> updates;
  for (size_t i = 0; i < step.items.size(); ++i) {
    FANFOLD_ASSIGN_OR_RETURN(updates.emplace_back(), access.RenewWeight(step, i, deltas));
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor adam_step,
                           access.Read(kAdamStepName, {DType::kInt64}));
  FANFOLD_RETURN_IF_ERROR(ComputeUpdates(updates, deltas, step.optimizer, adam_step, context_));

  RoundOutput output{.step = step.key + 1};
  FANFOLD_RETURN_IF_ERROR(SetIntegers(access, kStepName, pool, {}, {output.step}));
  if (IsAdam(step.optimizer)) {
    const uint64_t earlier = adam_step.data != nullptr ? adam_step.elements<uint64_t>()[0] : 0;
    FANFOLD_RETURN_IF_ERROR(SetIntegers(access, kAdamStepName, pool, {}, {earlier + 1}));
  }
  access.EraseIfAny(kLastRoundName);
  if (run_.durable) FANFOLD_RETURN_IF_ERROR(WriteLastRound(counted, pool, access));
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  if (compressed) {
    output.differences = WithDifferences(output.items, updates);
    output.start_version = access.WeightsVersion(run_.epoch);
  }
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  FANFOLD_RETURN_IF_ERROR(run_.durable ? access.SaveAndCommit(true) : access.Commit());
  output.weights_version = access.WeightsVersion(run_.epoch);
  return output;
}

absl::StatusOr<bool> RemoveWeights(JobContext& context, const Key& job) {
  const Key prefix = FragmentPrefix(job, "");
  WeightsAccess access(context, prefix, true);
  if (!access.EraseJob() || !access.Commit().ok()) return false;
  if (context.checkpointer == nullptr) return true;
  FANFOLD_RETURN_IF_ERROR(base::Annotate(
      context.checkpointer->Save().status(),
      "the weights are removed, but until a checkpoint succeeds a restart would bring them back"));
  return true;
}

}  // namespace fanfold::server
