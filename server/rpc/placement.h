// Decides where a run's results are written: to the client's memory, over a resident tensor, or to
// the pool.

#ifndef FANFOLD_SERVER_RPC_PLACEMENT_H_
#define FANFOLD_SERVER_RPC_PLACEMENT_H_

#include <span>
#include <vector>

#include "kernels/core/invocation.h"
#include "server/rpc/tensor_codec.h"

namespace fanfold::server {

// The destinations and output space of one request.
class Placement {
 public:
  absl::Status Decode(const v1::RunRequest& request, std::span<const kernels::Input> inputs,
                      Services& services);

  // Describes each output, and places in the invocation those that kernels can write where the
  // client wants them. Call before Bind.
  absl::StatusOr<std::vector<Outgoing>> PlaceOutputs(const kernels::Program& program,
                                                     std::span<const kernels::Input> inputs,
                                                     kernels::Invocation& invocation);

  // After the run: gives the outputs their data, and copies those that could not be placed.
  static void Deliver(const kernels::Invocation& invocation, std::span<Outgoing> outputs,
                      Metrics& metrics);

 private:
  std::vector<Outgoing> destinations_;
  OutputSpace space_;
  bool reads_regions_ = false;
};

// Lets updates replace their resident tensors in place, where the plan allows it and nothing but
// the store and this input holds the memory. Returns whether any does.
bool PlaceUpdates(std::span<const kernels::Input> inputs, kernels::Invocation& invocation);

// Gives the other updates the device's own memory, where their tensors belong there.
absl::Status KeepUpdatesOnDevice(const Residence& residence, kernels::Invocation& invocation);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_PLACEMENT_H_
