// Broadcast: every rank gets the root's tensors.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class BroadcastCollective final : public Collective {
 public:
  RoundKind kind() const override { return {2, "broadcast"}; }

  absl::Status Validate(const Arguments& arguments, int world_size,
                        Contribution& contribution) const override {
    if (arguments.root < 0 || arguments.root >= world_size)
      return base::Invalid("root ", arguments.root, " is not from 0 to ", world_size - 1);
    contribution.root = arguments.root;
    return absl::OkStatus();
  }

  bool HasInput(const Contribution& contribution, int rank) const override {
    return rank == contribution.root;
  }

  absl::Status Route(SliceRouter& router) const override {
    return router.Forward(router.contribution(0).root, SliceRouter::kEveryRank,
                          router.slice().offset);
  }
};

}  // namespace

const Collective& Broadcast() {
  static const BroadcastCollective collective;
  return collective;
}

}  // namespace fanfold::server
