// The weights, optimizer state and step of an elastic job, as resident tensors.

#ifndef FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_H_
#define FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_H_

#include <optional>
#include <span>
#include <string>

#include "server/rounds/core/contribution.h"
#include "server/rounds/core/job_context.h"

namespace fanfold::server {

class WeightsAccess;

// Each call is one transaction, and waits for the store. The job has weights if JOB/step exists.
// Tensors are replaced and never changed in place, so a result or a checkpoint can share them.
// A step computes in float32 or wider, on a master copy if the weight cannot take its exact result.
class Weights {
 public:
  // What a round needs to know of its result before it has any contribution.
  struct ResultPlan {
    // An outline of the reduced tensors. For a step they have the dtypes that it computes in.
    Contribution reduced;
    int64_t step_bytes = 0;  // The size of the new weights, state and differences.
  };

  // No weights_version of one `epoch` names the weights of another. Once `*over` is set, Init and
  // Step fail, so that an ended job cannot touch the next one's weights.
  Weights(JobContext& context, const Key& job, uint64_t epoch = 0,
          const std::atomic<bool>* over = nullptr);

  // The step and the weights. FAILED_PRECONDITION if there are none.
  absl::StatusOr<RoundOutput> Latest() const;

  // As Latest, but returns nothing, and reads no weight, if the job is at that step.
  absl::StatusOr<std::optional<RoundOutput>> LatestUnlessAt(uint64_t step) const;

  // The step, with a warning if `initial` has other names, dtypes or shapes than the weights.
  // FAILED_PRECONDITION if there are none.
  absl::StatusOr<RoundOutput> Compare(const Contribution& initial) const;

  // Sets the weights unless the job has some already, and returns whether it did. It refuses a NaN,
  // but not an infinity, which a model's attention mask may hold.
  absl::StatusOr<bool> Init(const Contribution& initial) const;

  // Fails as Step would for the key, the tensors' names, dtypes and shapes, or the optimizer.
  absl::StatusOr<ResultPlan> CheckStep(const Contribution& deltas) const;

  // If the step is mean.key, applies the optimizer and counts the step, together or not at all.
  absl::StatusOr<RoundOutput> Step(const Contribution& mean) const;

  // Deletes the weights, the optimizer's state and the step. Returns whether there were any.
  bool Remove() const;

 private:
  // Writes a checkpoint after Init and Remove, so that a crash neither leaves the workers no step
  // to go on from, nor brings an old run back.
  void Persist() const;

  absl::Status CheckWanted() const;
  absl::Status Check(const WeightsAccess& access, const Contribution& mean) const;

  JobContext& context_;
  const Key prefix_;
  const uint64_t epoch_;
  const std::atomic<bool>* over_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_ELASTIC_WEIGHTS_H_
