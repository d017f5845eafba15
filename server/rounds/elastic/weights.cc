#include "server/rounds/elastic/weights.h"

#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "kernels/core/scalar.h"
#include "server/rounds/elastic/finite.h"
#include "server/rounds/elastic/update.h"

namespace fanfold::server {
namespace {

// These names are in users' checkpoints.
constexpr std::string_view kStepName = "step";
constexpr std::string_view kWeightsPrefix = "weights/";
constexpr std::string_view kOptimizerPrefix = "optimizer/";
constexpr std::string_view kAdamStepName = "optimizer/adam_step";
constexpr std::string_view kMasterPrefix = "optimizer/master/";
constexpr std::string_view kVelocityPrefix = "optimizer/velocity/";
constexpr std::string_view kAdamMeanPrefix = "optimizer/adam_m/";
constexpr std::string_view kAdamSquarePrefix = "optimizer/adam_v/";

// The name prefixes of the state that the optimizer keeps for each weight, in its operands' order.
std::vector<std::string_view> StatePrefixes(const kernels::Node& optimizer) {
  if (IsAdam(optimizer)) return {kAdamMeanPrefix, kAdamSquarePrefix};
  const bool momentum = std::ranges::any_of(optimizer.attributes, [](const auto& attribute) {
    return attribute.name == "momentum" && attribute.value != kernels::Attribute::Value(0.0);
  });
  if (momentum) return {kVelocityPrefix};
  return {};
}

bool IsAveraged(const Contribution& step, const NamedTensor& delta) {
  return !IsFloat(delta.tensor.dtype) || std::ranges::binary_search(step.average, delta.name);
}

std::vector<std::string_view> StatePrefixes(const Contribution& step, const NamedTensor& delta) {
  return IsAveraged(step, delta) ? std::vector<std::string_view>() : StatePrefixes(step.optimizer);
}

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

// A claim on all of the job's tensors. Names are relative to the job.
class Weights::Access {
 public:
  // `added` are names that may not exist yet.
  Access(const Weights& weights, bool writes, std::span<const std::string> added = {})
      : context_(weights.context_), prefix_(weights.prefix_) {
    for (const std::string& name : added) transaction_.Add(KeyOf(name)).writes = true;
    context_.store.ClaimAndWait(transaction_, prefix_, writes);
  }
  Access(const Access&) = delete;
  ~Access() {
    if (!committed_) context_.store.Abort(transaction_);
  }

  absl::Status Commit() {
    committed_ = true;
    return context_.store.Commit(transaction_);
  }

  // Returns null if the name has no tensor. The tensor's bytes may be on the device.
  const kernels::Tensor* Find(std::string_view name) const {
    const auto found = transaction_.claims.find(KeyOf(name));
    const bool exists = found != transaction_.claims.end() && found->second.resident.version != 0;
    return exists ? &found->second.resident.tensor : nullptr;
  }

  // Returns the tensor in host memory, or one with no data if the name has none.
  absl::StatusOr<kernels::Tensor> Read(std::string_view name, const kernels::Tensor& like) const {
    const kernels::Tensor* found = Find(name);
    if (found == nullptr) return kernels::Tensor{like.dtype, like.shape};
    if (found->dtype != like.dtype || found->shape != like.shape) {
      return absl::FailedPreconditionError(
          base::Cat("the resident ", NamedTensor{KeyOf(name).name, *found}.Describe(),
                    " should be ", NamedTensor{"", like}.Describe()));
    }
    if (!kernels::OnDevice(found->data)) return *found;
    FANFOLD_ASSIGN_OR_RETURN(kernels::Tensor copy,
                             context_.pool.AllocateTensor(like.dtype, like.shape));
    FANFOLD_RETURN_IF_ERROR(
        context_.resident_memory.Copy(found->data, copy.data, copy.byte_count()));
    return copy;
  }

  absl::StatusOr<uint64_t> Step() const {
    if (Find(kStepName) == nullptr)
      return absl::FailedPreconditionError(
          "it has no weights; init sets them, and only --state-dir keeps them over a restart");
    FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor step, Read(kStepName, {DType::kInt64}));
    return step.elements<uint64_t>()[0];
  }

  // The names are sorted.
  std::vector<std::string> WeightNames() const {
    const std::string start = KeyOf(kWeightsPrefix).name;
    std::vector<std::string> names;
    for (const auto& [key, claim] : transaction_.claims) {
      if (claim.resident.version != 0 && key.name.starts_with(start))
        names.push_back(key.name.substr(start.size()));
    }
    return names;
  }

  // The tensors' bytes may be on the device.
  std::map<std::string, NamedTensor> WeightsByName() const {
    std::map<std::string, NamedTensor> weights;
    for (const std::string& name : WeightNames())
      weights[name] = {name, *Find(base::Cat(kWeightsPrefix, name))};
    return weights;
  }

  // Reads a tensor with the dtype and shape of `before`, if that is given, and replaces it with
  // unwritten memory for those of `after`.
  absl::StatusOr<WeightUpdate::Change> Renew(const std::string& name,
                                             const std::optional<kernels::Tensor>& before,
                                             const kernels::Tensor& after) {
    WeightUpdate::Change change{KeyOf(name).name};
    if (before) {
      FANFOLD_ASSIGN_OR_RETURN(change.before, Read(name, *before));
    }
    FANFOLD_ASSIGN_OR_RETURN(change.after, context_.pool.AllocateTensor(after.dtype, after.shape));
    Replace(name, change.after);
    return change;
  }

  // Renews the weight that the mean is for, with its master copy and its state.
  absl::StatusOr<WeightUpdate> RenewWeight(const Contribution& step, const NamedTensor& mean) {
    WeightUpdate update{mean.tensor, IsAveraged(step, mean)};
    const std::string weight_name = base::Cat(kWeightsPrefix, mean.name);
    const kernels::Tensor& weight = *Find(weight_name);
    const kernels::Tensor wide{kernels::ComputeDType(weight.dtype), weight.shape};
    FANFOLD_ASSIGN_OR_RETURN(update.weight, Renew(weight_name, weight, weight));
    if (wide.dtype != weight.dtype) {
      // A master of another shape belongs to a weight that has since been replaced.
      const std::string name = base::Cat(kMasterPrefix, mean.name);
      const kernels::Tensor* found = Find(name);
      const bool fits =
          found != nullptr && found->dtype == wide.dtype && found->shape == wide.shape;
      FANFOLD_ASSIGN_OR_RETURN(update.master,
                               Renew(name, fits ? std::optional(wide) : std::nullopt, wide));
    }
    for (std::string_view prefix : StatePrefixes(step, mean)) {
      // Checkpoints may hold 16-bit state.
      const std::string name = base::Cat(prefix, mean.name);
      const kernels::Tensor* found = Find(name);
      const DType stored = found != nullptr && IsFloat(found->dtype) ? found->dtype : wide.dtype;
      FANFOLD_ASSIGN_OR_RETURN(update.state.emplace_back(),
                               Renew(name, kernels::Tensor{stored, wide.shape}, wide));
    }
    return update;
  }

  // Adds the weights as they are after the replacements made so far.
  absl::Status AddWeightsTo(RoundOutput& output) const {
    for (const std::string& name : WeightNames()) {
      const std::string stored = base::Cat(kWeightsPrefix, name);
      const auto& replacement = transaction_.claims.at(KeyOf(stored)).replacement;
      FANFOLD_ASSIGN_OR_RETURN(const kernels::Tensor weight,
                               replacement ? *replacement : Read(stored, *Find(stored)));
      output.items.push_back({name, weight});
    }
    return absl::OkStatus();
  }

  void Replace(std::string_view name, kernels::Tensor tensor) {
    Store::Claim& claim = transaction_.claims.at(KeyOf(name));
    claim.replacement = std::move(tensor);
    claim.erase = false;
  }

  // Returns whether the job had any tensor. Users' other tensors under the job's name stay.
  bool EraseAll() {
    bool any = false;
    for (auto& [key, claim] : transaction_.claims) {
      const std::string_view name = std::string_view(key.name).substr(prefix_.name.size());
      const bool ours = name == kStepName || name.starts_with(kWeightsPrefix) ||
                        name.starts_with(kOptimizerPrefix);
      claim.erase = ours && claim.resident.version != 0;
      any |= claim.erase;
    }
    return any;
  }

 private:
  Key KeyOf(std::string_view name) const {
    return {prefix_.name_space, base::Cat(prefix_.name, name)};
  }

  JobContext& context_;
  const Key& prefix_;
  Store::Transaction transaction_;
  bool committed_ = false;
};

Weights::Weights(JobContext& context, const Key& job, const std::atomic<bool>* over)
    : context_(context),
      prefix_{job.name_space, absl::StrReplaceAll(job.name, {{"%", "%25"}, {"/", "%2F"}}) + "/"},
      over_(over) {}

absl::Status Weights::CheckWanted() const {
  return over_ != nullptr && *over_ ? absl::AbortedError("it has ended") : absl::OkStatus();
}

absl::StatusOr<RoundOutput> Weights::Latest() const {
  const Access access(*this, false);
  RoundOutput output;
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  return output;
}

absl::StatusOr<std::optional<RoundOutput>> Weights::LatestUnlessAt(uint64_t step) const {
  const Access access(*this, false);
  RoundOutput output;
  FANFOLD_ASSIGN_OR_RETURN(output.step, access.Step());
  if (output.step == step) return std::nullopt;
  FANFOLD_RETURN_IF_ERROR(access.AddWeightsTo(output));
  return output;
}

absl::StatusOr<RoundOutput> Weights::Compare(const Contribution& initial) const {
  constexpr size_t kMostNamed = 8;
  const Access access(*this, false);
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
  Access access(*this, true, names);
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

absl::Status Weights::Check(const Access& access, const Contribution& mean) const {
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
  const Access access(*this, false);
  FANFOLD_RETURN_IF_ERROR(Check(access, deltas));
  ResultPlan plan{deltas.Outline()};
  for (NamedTensor& mean : plan.reduced.items) {
    const kernels::Tensor& weight = *access.Find(base::Cat(kWeightsPrefix, mean.name));
    mean.tensor.dtype = kernels::ComputeDType(weight.dtype);
    const int64_t wide_tensors =
        std::ssize(StatePrefixes(deltas, mean)) + (kernels::IsHalf(weight.dtype) ? 1 : 0);
    plan.step_bytes += weight.byte_count() + wide_tensors * mean.tensor.byte_count();
  }
  return plan;
}

absl::StatusOr<RoundOutput> Weights::Step(const Contribution& mean) const {
  kernels::BufferPool& pool = context_.pool;
  std::vector<std::string> names = {std::string(kAdamStepName)};
  for (const NamedTensor& item : mean.items) {
    if (item.tensor.dtype == DType::kFloat32) names.push_back(base::Cat(kMasterPrefix, item.name));
    for (std::string_view prefix : StatePrefixes(mean, item))
      names.push_back(base::Cat(prefix, item.name));
  }
  Access access(*this, true, names);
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
  FANFOLD_RETURN_IF_ERROR(CheckWanted());
  FANFOLD_RETURN_IF_ERROR(access.Commit());
  return output;
}

bool Weights::Remove() const {
  Access access(*this, true);
  if (!access.EraseAll() || !access.Commit().ok()) return false;
  Persist();
  return true;
}

// A failure is logged, and the next checkpoint tries again.
void Weights::Persist() const {
  if (context_.checkpointer != nullptr) context_.checkpointer->Save().IgnoreError();
}

}  // namespace fanfold::server
