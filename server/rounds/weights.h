// The weights, optimizer state and step of an elastic job, as resident tensors.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_H_

#include <span>
#include <string>

#include "server/rounds/workshop.h"

namespace fanfold::server {

// Each call is one transaction, and waits for the store. The job has weights if JOB/step exists.
// Tensors are replaced and never changed in place, so an outcome or a checkpoint can share them.
class Weights {
 public:
  // Once `*over` is set, Init and Step fail, so that an ended job cannot touch the next one's
  // weights.
  Weights(Workshop& workshop, const Key& job, const std::atomic<bool>* over = nullptr);

  // The step, and the weights too if asked. FAILED_PRECONDITION if there are none.
  absl::StatusOr<Outcome> Latest(bool with_tensors) const;

  // Unless there are weights already. Returns whether it set them.
  absl::StatusOr<bool> Init(const Contribution& initial) const;

  // Fails as Step would for the key, the tensors' names, dtypes and shapes, or the optimizer.
  absl::Status CheckStep(const Contribution& mean) const;

  // If the step is mean.key, applies the optimizer and counts the step, together or not at all.
  absl::StatusOr<Outcome> Step(const Contribution& mean) const;

  // Returns whether there was anything.
  bool Remove() const;

  // How many tensors of a weight's size one step makes.
  static int TensorsPerWeight(const kernels::Node& optimizer);

 private:
  class Access;

  // After Init and Remove, so that a crash neither leaves the workers no step to go on from, nor
  // brings an old run back.
  void Persist() const;

  absl::Status CheckWanted() const;
  absl::Status Check(const Access& access, const Contribution& mean) const;

  Workshop& workshop_;
  const Key prefix_;
  const std::atomic<bool>* over_;
};

// Runs of elements of the items, small enough to stay in a core's cache.
struct ItemRun {
  size_t item;
  int64_t offset, count;  // In bytes, and in elements.
};
std::vector<ItemRun> CutIntoRuns(std::span<const Contribution::Item> items);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_H_
