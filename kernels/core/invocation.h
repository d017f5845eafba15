// An executable bound to the memory of one request.

#ifndef FANFOLD_KERNELS_CORE_INVOCATION_H_
#define FANFOLD_KERNELS_CORE_INVOCATION_H_

#include <memory>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "kernels/core/buffer_pool.h"
#include "kernels/core/device.h"
#include "kernels/core/program.h"

namespace fanfold::kernels {

// Use in order: Place any results, Bind, run launch() on the device, then read the results.
class Invocation {
 public:
  explicit Invocation(std::shared_ptr<const Executable> executable);

  // Makes the run write a result's slot to the caller's memory. That memory may overlap an input
  // only exactly, and only an input in the slot's may_overwrite. It may be OnDevice, unless the
  // slot is an argument's.
  void Place(int slot, Buffer memory) { results_[slot] = std::move(memory); }
  bool placed(int slot) const { return results_[slot] != nullptr; }

  // Lets an output that equals an input share that input's memory, provided that no result is
  // placed. The caller must then not write to any input while it uses the outputs.
  void ShareInputs() { shares_inputs_ = true; }

  // Allocates all other memory that the run needs, and checks and converts its arguments. The
  // program and inputs must be ones that compile to this executable. The inputs must outlive the
  // run.
  absl::Status Bind(const Program& program, std::span<const Input> inputs, BufferPool& pool);

  // Executable::cost, without the copies that Bind has found this run to skip.
  double cost() const { return cost_; }

  Launch& launch() { return launch_; }
  const std::shared_ptr<const Executable>& executable() const { return executable_; }
  const Plan& plan() const { return executable_->plan; }

  // Requires a result that is not absent. An output is always in host memory.
  Tensor tensor(const Result& result) const {
    const bool copied = !copies_.empty() && result.updated_input < 0 && copies_[result.slot];
    return {plan().slots[result.slot].dtype, result.shape,
            copied ? copies_[result.slot] : results_[result.slot]};
  }

 private:
  void TakeInputsForCopies(std::span<const Input> inputs);
  absl::Status BindDeviceSlots(std::span<const Input> inputs, BufferPool& pool);

  std::shared_ptr<const Executable> executable_;
  absl::InlinedVector<Buffer, 4> results_;  // By slot.

  // By slot, or empty: the host's copies of outputs that were placed on the device.
  std::vector<Buffer> copies_;

  Buffer workspace_;
  Launch launch_;
  double cost_;
  bool shares_inputs_ = false;
};

inline bool MayUpdateInPlace(const Plan& plan, const Result& update) {
  return std::ranges::count(plan.slots[update.slot].may_overwrite, update.updated_input) > 0;
}

// The bytes of one run's inputs and results. PeakBytes adds its workspace and scratch, and leaves
// out the updates that may be made in place.
int64_t InputAndResultBytes(const Plan& plan);
int64_t PeakBytes(const Executable& executable);

}  // namespace fanfold::kernels

#endif  // FANFOLD_KERNELS_CORE_INVOCATION_H_
