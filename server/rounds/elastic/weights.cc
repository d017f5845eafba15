#include "server/rounds/elastic/weights.h"

#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/elastic/finite.h"
#include "server/rounds/elastic/weights_access.h"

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

absl::StatusOr<kernels::Tensor> Count(kernels::BufferPool& pool, int64_t value) {
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor count, pool.AllocateTensor(DType::kInt64, {}));
  count.elements<int64_t>()[0] = value;
  return count;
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

// The op checks its own settings, so one element is put through it.
absl::Status CheckOptimizer(const kernels::Node& optimizer, JobContext& context) {
  if (!IsAdam(optimizer) && optimizer.op != "apply_sgd")
    return base::Invalid("the optimizer must be apply_sgd or apply_adam, not ",
                         base::Quote(optimizer.op));
  const size_t operands = 1 + StatePrefixes(optimizer).size() + (IsAdam(optimizer) ? 1 : 0);
  for (const auto& [name, value] : optimizer.attributes) {
    if (operands == 1 && name == "nesterov" && value == kernels::Attribute::Value(true))
      return base::Invalid("nesterov needs a momentum above 0");
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor zero, Count(context.pool, 0));
  std::vector<Arithmetic::Change> state(operands, {zero.data});
  return context.arithmetic.Update(optimizer, DType::kFloat64, 1, zero.data, state);
}

}  // namespace

Weights::Weights(JobContext& context, const Key& job, uint64_t epoch, const std::atomic<bool>* over)
    : context_(context),
      prefix_{job.name_space, absl::StrReplaceAll(job.name, {{"%", "%25"}, {"/", "%2F"}}) + "/"},
      epoch_(epoch),
      over_(over) {}

absl::Status Weights::CheckWanted() const {
  return over_ != nullptr && *over_ ? absl::AbortedError("it has ended") : absl::OkStatus();
}

absl::StatusOr<RoundOutput> Weights::Latest() const {
  const WeightsAccess access(context_, prefix_, false);
  RoundOutput output{.weights_version = access.WeightsVersion(epoch_)};
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  return output;
}

absl::StatusOr<std::optional<RoundOutput>> Weights::LatestUnlessAt(uint64_t step) const {
  const WeightsAccess access(context_, prefix_, false);
  RoundOutput output{.weights_version = access.WeightsVersion(epoch_)};
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  if (output.step == step) return std::nullopt;
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  return output;
}

absl::StatusOr<RoundOutput> Weights::Compare(const Contribution& initial) const {
  constexpr size_t kMostNamed = 8;
  const WeightsAccess access(context_, prefix_, false);
  RoundOutput output;
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  std::map<std::string, NamedTensor> unmatched = access.WeightsByName();
  std::vector<std::string> differences;
  for (const NamedTensor& item : initial.items) {
    const auto weight = unmatched.extract(item.name);
    if (!weight) {
      differences.push_back(base::Cat("the job lacks ", item.Describe()));
    } else if (const kernels::Tensor& held = weight.mapped().tensor;
               held.dtype != item.tensor.dtype || held.shape != item.tensor.shape) {
      differences.push_back(base::Cat("init has ", item.Describe(), " where the job has ",
                                      weight.mapped().Describe()));
    }
  }
  for (const auto& [name, weight] : unmatched)
    differences.push_back(base::Cat("init lacks ", weight.Describe()));
  if (differences.empty()) return output;
  if (const size_t count = differences.size(); count > kMostNamed) {
    differences.resize(kMostNamed);
    differences.push_back(base::Cat("and ", count - kMostNamed, " more"));
  }
  output.warning = base::Cat("gave init another model than the job holds at step ", output.step,
                             ", and the job keeps its own: ", absl::StrJoin(differences, "; "),
                             ". Use another name, or abort the job with remove_weights");
  return output;
}

absl::StatusOr<bool> Weights::Init(const Contribution& initial) const {
  std::vector<std::string> names = {std::string(kStepName)};
  for (const NamedTensor& item : initial.items) {
    if (prefix_.name.size() + kVelocityPrefix.size() + item.name.size() > kMaxNameBytes) {
      return base::Invalid("with the job's, the name ", base::Quote(item.name),
                           " passes the limit of ", kMaxNameBytes, " bytes");
    }
    names.push_back(base::Cat(kWeightsPrefix, item.name));
  }
  WeightsAccess access(context_, prefix_, true, names);
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  if (access.Find(kStepName) != nullptr) return false;
  for (const NamedTensor& item : initial.items) FANFOLD_RETURN_IF_ERROR(CheckNoNan(item));
  access.EraseAll();
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor step, Count(context_.pool, 0));
  access.Replace(kStepName, std::move(step));
  for (size_t i = 0; i < initial.items.size(); ++i)
    access.Replace(names[i + 1], initial.items[i].tensor);
  FANFOLD_RETURN_IF_ERROR(access.Commit());
  Persist();
  return true;
}

absl::Status Weights::Check(const WeightsAccess& access, const Contribution& mean) const {
  FANFOLD_ASSIGN_OR_RETURN(const uint64_t step, access.Step());
  if (mean.key != step) {
    const std::string message = base::Cat("the key is ", mean.key, ", but the weights are at step ",
                                          step, "; latest gives them");
    return mean.key < step ? absl::OutOfRangeError(message)
                           : absl::FailedPreconditionError(message);
  }
  std::map<std::string, NamedTensor> unmatched = access.WeightsByName();
  for (const std::string& name : mean.average) {
    if (!unmatched.contains(name))
      return base::Invalid("average names ", base::Quote(name), ", which is not among the weights");
  }
  for (const NamedTensor& item : mean.items) {
    const auto weight = unmatched.extract(item.name);
    if (!weight)
      return base::Invalid(item.Describe(), item.name.empty() ? ", which has no name," : "",
                           " is not among the weights");
    const kernels::Tensor& tensor = weight.mapped().tensor;
    if (!DeltaFits(item.tensor, tensor))
      return base::Invalid(item.Describe(), " does not match the weight ",
                           weight.mapped().Describe());
    if (tensor.dtype == DType::kBool)
      return base::Invalid(item.Describe(), " cannot take a step; leave it out");
  }
  for (const auto& [name, weight] : unmatched) {
    if (IsFloat(weight.tensor.dtype))
      return base::Invalid("nothing was given for the weight ", weight.Describe());
  }
  return CheckOptimizer(mean.optimizer, context_);
}

absl::StatusOr<Weights::ResultPlan> Weights::CheckStep(const Contribution& deltas) const {
  const WeightsAccess access(context_, prefix_, false);
  ResultPlan plan{deltas.Outline()};
  for (NamedTensor& mean : plan.reduced.items) mean = {mean.name, mean.layout()};
  FANFOLD_RETURN_IF_ERROR(Check(access, plan.reduced));
  for (NamedTensor& mean : plan.reduced.items) {
    const kernels::Tensor& weight = *access.Find(base::Cat(kWeightsPrefix, mean.name));
    mean.tensor.dtype = kernels::ComputeDType(weight.dtype);
    plan.step_bytes += access.RenewedBytes(deltas, mean);
  }
  return plan;
}

absl::StatusOr<RoundOutput> Weights::Step(const Contribution& mean) const {
  kernels::BufferPool& pool = context_.pool;
  const bool compressed = mean.compression != base::Compression::kNone;
  std::vector<std::string> names = {std::string(kAdamStepName)};
  for (const NamedTensor& item : mean.items) {
    names.push_back(base::Cat(kMasterPrefix, item.name));
    if (compressed) names.push_back(base::Cat(kSentPrefix, item.name));
    for (std::string_view prefix : StatePrefixes(mean, item))
      names.push_back(base::Cat(prefix, item.name));
  }
  WeightsAccess access(context_, prefix_, true, names);
  FANFOLD_RETURN_IF_ERROR(Check(access, mean));

  std::vector<WeightUpdate> updates;
  for (const NamedTensor& item : mean.items) {
    FANFOLD_ASSIGN_OR_RETURN(updates.emplace_back(), access.RenewWeight(mean, item));
  }
  FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor adam_step,
                           access.Read(kAdamStepName, {DType::kInt64}));
  FANFOLD_RETURN_IF_ERROR(ComputeUpdates(updates, mean.optimizer, adam_step, context_));

  RoundOutput output{.step = mean.key + 1};
  FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor step, Count(pool, static_cast<int64_t>(output.step)));
  access.Replace(kStepName, std::move(step));
  if (IsAdam(mean.optimizer)) {
    const uint64_t earlier = adam_step.data != nullptr ? adam_step.elements<uint64_t>()[0] : 0;
    FANFOLD_ASSIGN_OR_RETURN(step, Count(pool, static_cast<int64_t>(earlier + 1)));
    access.Replace(kAdamStepName, std::move(step));
  }
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  if (compressed) {
    output.differences = WithDifferences(output.items, updates);
    output.start_version = access.WeightsVersion(epoch_);
  }
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  FANFOLD_RETURN_IF_ERROR(access.Commit());
  output.weights_version = access.WeightsVersion(epoch_);
  return output;
}

bool Weights::Remove() const {
  WeightsAccess access(context_, prefix_, true);
  if (!access.EraseAll() || !access.Commit().ok()) return false;
  Persist();
  return true;
}

// A failure is logged, and the next checkpoint tries again.
void Weights::Persist() const {
  if (context_.checkpointer != nullptr) context_.checkpointer->Save().IgnoreError();
}

}  // namespace fanfold::server
