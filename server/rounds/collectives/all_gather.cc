// All-gather: every rank gets all ranks' tensors, stacked along a new first axis.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class AllGatherCollective final : public Collective {
 public:
  RoundKind kind() const override { return {3, "all_gather"}; }

  kernels::Shape ResultShape(const Contribution& contribution, size_t item, int /*rank*/,
                             int world_size) const override {
    kernels::Shape stacked = contribution.items[item].tensor.shape;
    stacked.insert(stacked.begin(), world_size);
    return stacked;
  }

  int64_t ResultBytes(const Contribution& /*contribution*/, int64_t input_bytes, int /*rank*/,
                      int world_size) const override {
    return input_bytes * world_size;
  }

  // The protocol orders the result by stripe, and within a stripe by rank. So a slice must be a
  // whole stripe.
  int64_t slice_step_bytes() const override { return base::kStripeBytes; }

  absl::Status Route(SliceRouter& router) const override {
    for (int rank = 0; rank < router.world_size(); ++rank) {
      const int64_t row_start = rank * router.tensor(rank).byte_count();
      FANFOLD_RETURN_IF_ERROR(
          router.Forward(rank, SliceRouter::kEveryRank, row_start + router.slice().offset));
    }
    return absl::OkStatus();
  }
};

}  // namespace

const Collective& AllGather() {
  static const AllGatherCollective collective;
  return collective;
}

}  // namespace fanfold::server
