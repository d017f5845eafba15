// The interface of a collective operation, and the table of all of them.

#ifndef FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_
#define FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_

#include <string_view>

#include "server/rounds/collectives/slice_router.h"
#include "server/rounds/core/contribution.h"

namespace fanfold::server {

// Says what a round means: which contributions are valid, what each rank gets, and how one slice
// of the inputs becomes pieces of the results. It has no state, and knows nothing of how bytes
// travel. The defaults suit a collective in which every rank gives and gets the same shapes.
class Collective {
 public:
  // The fields of a Contribution message that only some collectives read.
  struct Arguments {
    std::string_view op;
    int root = 0;
  };

  virtual ~Collective() = default;

  virtual RoundKind kind() const = 0;

  // Copies the arguments that this collective uses into the contribution, and makes the checks that
  // need no other rank's.
  virtual absl::Status Validate(const Arguments& /*arguments*/, int /*world_size*/,
                                Contribution& /*contribution*/) const {
    return absl::OkStatus();
  }

  // INVALID_ARGUMENT, naming both ranks, unless their contributions can be in one round. `theirs`
  // is of this collective, and `ours` may be of any.
  virtual absl::Status ValidatePair(int rank, const Contribution& ours, int other_rank,
                                    const Contribution& theirs) const {
    return CheckAgree(rank, ours, other_rank, theirs);
  }

  // Whether the rank's tensors have elements, and not only names, dtypes and shapes.
  virtual bool HasInput(const Contribution& /*contribution*/, int /*rank*/) const { return true; }

  // The shape of the rank's result for one of the tensors that it contributed.
  virtual kernels::Shape ResultShape(const Contribution& contribution, size_t item, int /*rank*/,
                                     int /*world_size*/) const {
    return contribution.items[item].tensor.shape;
  }

  // How many bytes of result the rank gets for that many bytes of each rank's input.
  virtual int64_t ResultBytes(const Contribution& /*contribution*/, int64_t input_bytes,
                              int /*rank*/, int /*world_size*/) const {
    return input_bytes;
  }

  // A slice is a multiple of this size, or ends its stripe.
  virtual int64_t slice_step_bytes() const { return base::kStripeStepBytes; }

  // Turns the router's slice into results. Several threads may each route a slice at once.
  virtual absl::Status Route(SliceRouter& router) const = 0;
};

// The collective with that number in Contribution.Kind, or null.
const Collective* FindCollective(int kind_number);

// Each is defined in the file of its name, and listed in collective.cc.
const Collective& AllReduce();
const Collective& Broadcast();
const Collective& AllGather();
const Collective& Barrier();

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_
