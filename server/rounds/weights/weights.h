// The weights, optimizer state and step of one fragment of an elastic job, as resident tensors.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_H_

#include <optional>
#include <span>
#include <string>

#include "server/rounds/core/contribution.h"
#include "server/rounds/weights/update.h"

namespace fanfold::server {

class WeightsAccess;

// A contribution that a step has counted.
struct Counted {
  int rank = 0;
  uint64_t worker_id = 0, tag = 0;
};

// Each call is one transaction, and waits for the store. The fragment has weights if its step
// exists. Tensors are replaced and never changed in place, so a result or a checkpoint can share
// them. A step computes in float32 or wider, on a master copy if the weight cannot take its exact
// result.
class Weights {
 public:
  // The run of the job that makes the calls.
  struct Run {
    uint64_t epoch = 0;  // No weights_version of one epoch names the weights of another.
    bool durable = false;
    // Once it is set, Init and Step fail, so that an ended job cannot touch the next one's weights.
    const std::atomic<bool>* over = nullptr;
  };

  Weights(JobContext& context, const Key& job, std::string_view fragment, const Run& run);

  // The step and the weights. FAILED_PRECONDITION if there are none. At `unless_at_step` it is only
  // the step.
  absl::StatusOr<RoundOutput> Latest(std::optional<uint64_t> unless_at_step) const;

  // What a worker's step gets from a job that has started afresh: as Latest(key). If that key's
  // step was the last, and was durable, the output also says whom it counted.
  absl::StatusOr<RoundOutput> LatestAfterRestart(uint64_t key, uint64_t worker_id) const;

  struct Comparison {
    uint64_t step = 0;
    std::string differences;  // Empty if the names, dtypes and shapes are the same.
  };

  // Returns nothing if there are no weights to compare `initial` with.
  absl::StatusOr<std::optional<Comparison>> Compare(const Contribution& initial) const;

  // Sets the weights unless there are some already, and returns whether it did. It refuses a NaN,
  // but not an infinity, which a model's attention mask may hold.
  absl::StatusOr<bool> Init(const Contribution& initial) const;

  // Fails as Step would for the key, or for the tensors' names, dtypes and shapes.
  absl::Status CheckStep(const Contribution& step) const;

  // If the fragment is at step.key, applies the optimizer and counts the step, together or not at
  // all. `step` is an outline of the contributions that `deltas` merges.
  absl::StatusOr<RoundOutput> Step(const Contribution& step, MergedTensors& deltas,
                                   std::span<const Counted> counted) const;

 private:
  absl::Status CheckWanted() const;

  JobContext& context_;
  const Key prefix_;
  const Run run_;
};

// The op checks its own settings, so one element is put through it.
absl::Status CheckOptimizer(const kernels::Node& optimizer, JobContext& context);

// Deletes the weights, state and step of all the job's fragments. Returns whether there were any.
absl::StatusOr<bool> RemoveWeights(JobContext& context, const Key& job);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_WEIGHTS_H_
