// Broadcast: every rank gets the root's tensors.

#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class BroadcastCollective final : public Collective {
 public:
  RoundKind kind() const override { return {2, "broadcast"}; }

  absl::Status TakeArguments(const Arguments& arguments, int world_size,
                             Contribution& contribution) const override {
    return TakeRoot(arguments.root, world_size, contribution);
  }

  bool HasInput(const Contribution& contribution) const override {
    return contribution.rank == contribution.root;
  }

  absl::Status Route(SliceRouter& router) const override {
    return router.Forward(router.giver(0).root, router.slice().offset);
  }
};

}  // namespace

const Collective& Broadcast() {
  static const BroadcastCollective collective;
  return collective;
}

}  // namespace fanfold::server
