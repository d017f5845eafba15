// Decides where a run's results are written: to the client's memory, over a resident tensor, or to
// the pool.

#ifndef FANFOLD_SERVER_RUNTIME_PLACEMENT_H_
#define FANFOLD_SERVER_RUNTIME_PLACEMENT_H_

#include <span>
#include <vector>

#include "kernels/core/invocation.h"
#include "server/runtime/calls.h"
#include "server/store/resident_memory.h"
#include "server/transport/regions.h"

namespace fanfold::server {

// Hands out pieces of the shared memory that a call offers for its results. It is empty until Open.
class OutputSpace {
 public:
  absl::Status Open(const RegionRange& range, const Regions& regions);
  std::span<std::byte> bytes() const { return {start_.memory.get(), length_}; }

  // Returns nothing if `bytes` do not fit, or are few enough to travel in the reply.
  std::optional<RegionBuffer> Take(int64_t bytes);

 private:
  RegionBuffer start_;
  size_t length_ = 0, used_ = 0;
};

// The destinations and output space of one run.
class Placement {
 public:
  // Finds their memory, and checks that they overlap neither each other nor, for the output space,
  // an input.
  absl::Status Open(const RunArgs& args, std::span<const kernels::Input> inputs,
                    const Regions& regions);

  // Describes each output. Where a kernel can safely write one straight to the client's memory, it
  // is placed there. Call it before Invocation::Bind.
  absl::StatusOr<std::vector<OutputTensor>> PlaceOutputs(const kernels::Program& program,
                                                         std::span<const kernels::Input> inputs,
                                                         kernels::Invocation& invocation);

  // After the run, gives the outputs their data, and copies the shared ones that were not placed.
  static void Deliver(const kernels::Invocation& invocation, std::span<OutputTensor> outputs,
                      Metrics& metrics);

 private:
  absl::Status AddDestination(const TensorArg& given, const Regions& regions);

  std::vector<OutputTensor> destinations_;
  OutputSpace space_;
  bool reads_regions_ = false;
};

// Lets updates overwrite their resident tensors, where the plan allows it and only the store and
// this request's input hold the memory. Returns whether any update will.
bool PlaceUpdates(std::span<const kernels::Input> inputs, kernels::Invocation& invocation);

// Gives device memory to the updates that are not yet placed and whose tensors belong there.
absl::Status KeepUpdatesOnDevice(const ResidentMemory& resident_memory,
                                 kernels::Invocation& invocation);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_PLACEMENT_H_
