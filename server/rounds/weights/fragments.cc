#include "server/rounds/weights/fragments.h"

#include "base/status.h"
#include "server/rounds/weights/names.h"

namespace fanfold::server {
namespace {

std::string DescribePosition(ServerPosition position) {
  if (position.count == 1) return "this server alone";
  return base::Cat("this server as number ", position.index, " of ", position.count);
}

}  // namespace

absl::Status Fragments::CheckPosition(const Contribution& call) {
  if (call.fragment.empty()) return absl::OkStatus();
  if (!position_) {
    for (const auto& [name, resident] :
         context_.store.Select(FragmentPrefix(job_, ""), base::Cat("/", kPositionName))) {
      const std::optional<JobTensorName> parsed = ParseJobTensorName(name);
      const kernels::Tensor& pair = resident.tensor;
      if (parsed && parsed->rest == kPositionName && pair.dtype == DType::kInt64 &&
          pair.size() == 2 && !kernels::OnDevice(pair.data))
        position_ = {pair.elements<int64_t>()[0], pair.elements<int64_t>()[1]};
    }
  }
  if (position_.value_or(call.position) == call.position) return absl::OkStatus();
  const auto named = setters_.upper_bound("");
  return absl::FailedPreconditionError(base::Cat(
      "it lists ", DescribePosition(call.position), ", but ",
      named != setters_.end() ? base::Cat("rank ", named->second, " lists ")
                              : "the job's fragments were set with ",
      DescribePosition(*position_), "; fragments need the same servers, in the same order"));
}

absl::Status Fragments::CheckNotMixed(const Contribution& initial) const {
  const bool whole = initial.fragment.empty();
  Key other = FragmentPrefix(job_, "");
  other.name += whole ? kFragmentsPrefix : kWeightsPrefix;
  if (!context_.store.HasAny(other)) return absl::OkStatus();
  const auto setter = whole ? setters_.upper_bound("") : setters_.find("");
  return absl::FailedPreconditionError(
      base::Cat("it has the model ", whole ? "whole" : "in fragments", ", but ",
                setter != setters_.end() ? base::Cat("rank ", setter->second) : "the job",
                " has it ", whole ? "in fragments" : "whole",
                ". Use another name, or abort the job with remove_weights"));
}

absl::Status Fragments::NameOtherRank(const absl::Status& status, const Contribution& call) const {
  const auto own = setters_.find(call.fragment);
  std::string other;
  if (absl::IsInvalidArgument(status) && own != setters_.end() && own->second != call.rank)
    other = base::Cat("; the weights are as rank ", own->second, " gave them");
  if (absl::IsFailedPrecondition(status) && own == setters_.end() && !setters_.empty()) {
    const auto& [fragment, rank] = *setters_.begin();
    other = base::Cat("; rank ", rank, " uses ", NameFragment(fragment));
  }
  return other.empty() ? status : absl::Status(status.code(), base::Cat(status.message(), other));
}

absl::StatusOr<RoundOutput> Fragments::Latest(const Contribution& call) {
  FANFOLD_RETURN_IF_ERROR(CheckPosition(call));
  absl::StatusOr<RoundOutput> latest = WeightsOf(call).Latest(call.unless_at_step);
  FANFOLD_RETURN_IF_ERROR(NameOtherRank(latest.status(), call));
  return latest;
}

absl::StatusOr<RoundOutput> Fragments::LatestAfterRestart(const Contribution& step,
                                                          uint64_t worker_id) {
  FANFOLD_RETURN_IF_ERROR(CheckPosition(step));
  return WeightsOf(step).LatestAfterRestart(step.key, worker_id);
}

absl::StatusOr<std::optional<RoundOutput>> Fragments::Compare(const Contribution& initial) {
  FANFOLD_RETURN_IF_ERROR(CheckPosition(initial));
  if (initial.needs_same_model) FANFOLD_RETURN_IF_ERROR(CheckNotMixed(initial));
  FANFOLD_ASSIGN_OR_RETURN(const auto comparison, WeightsOf(initial).Compare(initial));
  if (!comparison) return std::nullopt;
  RoundOutput output{.step = comparison->step};
  if (comparison->differences.empty()) {
    setters_.try_emplace(initial.fragment, initial.rank);
    return output;
  }
  const auto setter = setters_.find(initial.fragment);
  output.warning = base::Cat(
      "gave init another model than the job holds at step ", output.step,
      initial.fragment.empty() ? "" : " in " + NameFragment(initial.fragment),
      setter != setters_.end() ? base::Cat(" (as rank ", setter->second, " gave it)") : "",
      ", and the job keeps its own: ", comparison->differences,
      ". Use another name, or abort the job with remove_weights");
  if (initial.needs_same_model) return absl::FailedPreconditionError("it " + output.warning);
  return output;
}

absl::StatusOr<bool> Fragments::Init(const Contribution& initial) {
  FANFOLD_RETURN_IF_ERROR(CheckPosition(initial));
  measured_.clear();
  FANFOLD_ASSIGN_OR_RETURN(const bool first, WeightsOf(initial).Init(initial));
  if (first) setters_[initial.fragment] = initial.rank;
  return first;
}

absl::StatusOr<Footprint> Fragments::CheckStep(const Contribution& step) {
  FANFOLD_RETURN_IF_ERROR(CheckPosition(step));
  FANFOLD_RETURN_IF_ERROR(NameOtherRank(WeightsOf(step).CheckStep(step), step));
  FANFOLD_RETURN_IF_ERROR(CheckOptimizer(step.optimizer, context_));
  const Footprint footprint = FootprintOf(step);
  AwaitCheckpointUnlessFree(footprint.headroom());
  return footprint;
}

absl::StatusOr<RoundOutput> Fragments::Step(const Contribution& step, MergedTensors& deltas,
                                            std::span<const Counted> counted) {
  const Footprint footprint = FootprintOf(step);
  AwaitCheckpointUnlessFree(footprint.headroom());
  if (step.key == 0 || footprint.grows) measured_.clear();
  return WeightsOf(step).Step(step, deltas, counted);
}

Footprint Fragments::FootprintOf(const Contribution& step) {
  const auto known = measured_.find(step.fragment);
  if (known != measured_.end() && CheckSameArguments(0, step, 0, known->second.step).ok())
    return known->second.footprint;
  const Footprint footprint = MeasureFootprint(context_, job_, step);
  Contribution arguments = step;
  arguments.items.clear();
  arguments.header_memory = nullptr;
  measured_.insert_or_assign(step.fragment, Measured{std::move(arguments), footprint});
  return footprint;
}

void Fragments::AwaitCheckpointUnlessFree(int64_t bytes) const {
  if (context_.checkpointer != nullptr && !context_.pool.CheckRoom(bytes).ok())
    context_.checkpointer->AwaitIdle();
}

}  // namespace fanfold::server
