// All-gather: every rank gets all ranks' tensors, stacked along a new first axis.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class AllGatherCollective final : public Collective {
 public:
  RoundKind kind() const override { return {3, "all_gather"}; }

  std::vector<NamedTensor> Results(const Contribution& contribution,
                                   int world_size) const override {
    std::vector<NamedTensor> stacked = contribution.items;
    for (NamedTensor& item : stacked)
      item.tensor.shape.insert(item.tensor.shape.begin(), world_size);
    return stacked;
  }

  int result_rows(int world_size) const override { return world_size; }

  // The protocol orders the result by stripe, and within a stripe by rank. So a slice must be a
  // whole stripe.
  int64_t slice_step_bytes() const override { return base::kStripeBytes; }

  absl::Status Route(SliceRouter& router) const override {
    for (int rank = 0; rank < router.giver_count(); ++rank) {
      const int64_t row_start = rank * router.item().tensor.byte_count();
      FANFOLD_RETURN_IF_ERROR(router.Forward(rank, row_start + router.slice().offset));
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
