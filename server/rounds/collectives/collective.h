// The interface of a collective operation, and the table of all of them.

#ifndef FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_
#define FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_

#include <string>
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

  // Whether ranks give and receive different parts, and say what they expect.
  bool has_parts() const { return kind().number >= static_cast<int>(base::PartedKind::kReduce); }

  // Copies the arguments that this collective uses into the contribution, sets its parts, and makes
  // the checks that need no other rank's. The contribution must have its rank.
  absl::Status Validate(const Arguments& arguments, int world_size,
                        Contribution& contribution) const;

  // INVALID_ARGUMENT, naming both ranks, unless their arguments can be in one round. `theirs` is of
  // this collective, and `ours` may be of any.
  virtual absl::Status ValidatePair(const Contribution& ours, const Contribution& theirs) const {
    return CheckSameArguments(ours.rank, ours, theirs.rank, theirs);
  }

  // Names a part in an error, such as "the part for rank 2". Empty if there is only one.
  virtual std::string DescribePart(int /*part*/, int /*world_size*/) const { return ""; }

  // Whether the rank's tensors have elements, and not only names, dtypes and shapes.
  virtual bool HasInput(const Contribution& /*contribution*/) const { return true; }

  // The names, dtypes and shapes of the rank's result.
  virtual std::vector<NamedTensor> Results(const Contribution& contribution,
                                           int /*world_size*/) const {
    return has_parts() ? contribution.expected : contribution.items;
  }

  // How many bytes of result a receiver gets for each byte of a part.
  virtual int result_rows(int /*world_size*/) const { return 1; }

  // A slice is a multiple of this size, or ends its stripe.
  virtual int64_t slice_step_bytes() const { return base::kStripeStepBytes; }

  // Turns the router's slice into results. Several threads may each route a slice at once.
  virtual absl::Status Route(SliceRouter& router) const = 0;

 protected:
  // The collective's own share of Validate, which comes before the parts are set.
  virtual absl::Status TakeArguments(const Arguments& /*arguments*/, int /*world_size*/,
                                     Contribution& /*contribution*/) const {
    return absl::OkStatus();
  }

  static absl::Status TakeRoot(int root, int world_size, Contribution& contribution);
};

// The collective with that number in Contribution.Kind, or null.
const Collective* FindCollective(int kind_number);

// Each of these is listed in collective.cc. The first three are defined in the files of their
// names.
const Collective& Broadcast();
const Collective& AllGather();
const Collective& Barrier();

// reductions.cc
const Collective& AllReduce();
const Collective& Reduce();
const Collective& ReduceScatter();

// moves.cc
const Collective& Gather();
const Collective& Scatter();
const Collective& AllToAll();
const Collective& UnevenAllGather();
const Collective& Send();
const Collective& Recv();

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_COLLECTIVES_COLLECTIVE_H_
