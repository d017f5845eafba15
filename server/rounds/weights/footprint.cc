#include "server/rounds/weights/footprint.h"

#include <map>

#include "base/status.h"
#include "base/units.h"
#include "server/rounds/weights/weights_access.h"

namespace fanfold::server {
namespace {

// The most that a thread holds of merged deltas, spilled contributions and temporaries.
constexpr int64_t kScratchBytesPerThread = 4 << 20;

struct FragmentBytes {
  bool has_stepped = false;
  int64_t weights = 0, held = 0;
  StepBytes step;
};

std::map<std::string, FragmentBytes> MeasureFragments(JobContext& context, const Key& job,
                                                      const Contribution& step) {
  std::map<std::string, FragmentBytes> fragments;
  for (const auto& [resident_name, resident] : context.store.Select(FragmentPrefix(job, ""))) {
    const std::optional<JobTensorName> name = ParseJobTensorName(resident_name);
    if (!name) continue;
    FragmentBytes& fragment = fragments[name->fragment];
    const kernels::Tensor& tensor = resident.tensor;
    if (name->rest == kStepName) {
      fragment.has_stepped = tensor.dtype == DType::kInt64 && tensor.size() == 1 &&
                             !kernels::OnDevice(tensor.data) && tensor.elements<int64_t>()[0] != 0;
    }
    if (name->rest.starts_with(kOptimizerPrefix) && !name->rest.starts_with(kSentPrefix) &&
        name->rest != kLastRoundName)
      fragment.held += tensor.byte_count();
    if (!name->rest.starts_with(kWeightsPrefix)) continue;
    const StepBytes bytes = BytesOfStep(step, {name->rest.substr(kWeightsPrefix.size()), tensor});
    fragment.weights += tensor.byte_count();
    fragment.held += tensor.byte_count();
    fragment.step.state += bytes.state;
    fragment.step.difference += bytes.difference;
    fragment.step.sent += bytes.sent;
  }
  return fragments;
}

// `more` is what the job needs beyond the memory that is in use now.
absl::Status TooLarge(std::string_view needs, int64_t more, const kernels::BufferPool& pool) {
  const int64_t least_mib = kernels::CeilDiv(pool.used_bytes() + more, 1 << 20);
  return base::OutOfMemory("the job needs ", needs, ", and --memory-limit is ",
                           base::FormatBytes(pool.limit_bytes()),
                           ". With all else that is in use now, that must be at least ", least_mib,
                           "MiB. A new job could instead have more fragments or more servers");
}

}  // namespace

absl::Status Footprint::CheckRoom(const kernels::BufferPool& pool) const {
  if (pool.CheckRoom(headroom()).ok()) return absl::OkStatus();
  return TooLarge(base::Cat(base::FormatBytes(needed), " of memory on this server (",
                            base::FormatBytes(settled), " for its weights and state, and ",
                            base::FormatBytes(needed - settled), " more during a step)"),
                  headroom(), pool);
}

Footprint MeasureFootprint(JobContext& context, const Key& job, const Contribution& step) {
  Footprint footprint;
  int64_t largest = 0, first_step_only = 0;
  for (const auto& [name, fragment] : MeasureFragments(context, job, step)) {
    const bool asked = name == step.fragment;
    const int64_t state = fragment.has_stepped && !asked ? fragment.held : fragment.step.state;
    if (asked) {
      footprint.renewed = state;
      footprint.grows = state != fragment.held;
    }
    footprint.weights += fragment.weights;
    footprint.held += fragment.held;
    footprint.settled += std::max(state, fragment.held);
    largest = std::max(largest, state + fragment.step.difference);
    // The last result keeps its differences, and a restore needs a copy of what was sent. Once the
    // fragment has stepped, the pool's own count has those that exist.
    if (fragment.has_stepped) continue;
    first_step_only +=
        fragment.step.difference + (context.checkpointer != nullptr ? fragment.step.sent : 0);
  }
  const int64_t scratch =
      std::min(2 * largest, kScratchBytesPerThread * context.executor.threads());
  const int64_t growth = footprint.settled - footprint.held + largest;
  // The pool rounds a buffer up by as much as 1/64.
  footprint.needed = footprint.held + growth + growth / 64 + first_step_only + scratch;
  return footprint;
}

absl::Status CheckRoomForWeights(JobContext& context, const Key& job, const Contribution& initial) {
  const int64_t bytes = initial.byte_count();
  if (context.pool.CheckRoom(bytes).ok()) return absl::OkStatus();
  int64_t held = 0;
  for (const auto& [name, fragment] : MeasureFragments(context, job, initial))
    held += fragment.held;
  return TooLarge(base::Cat(base::FormatBytes(held + bytes),
                            " of memory on this server for its weights, and at least ",
                            base::FormatBytes(bytes), " more for a step"),
                  2 * bytes, context.pool);
}

}  // namespace fanfold::server
