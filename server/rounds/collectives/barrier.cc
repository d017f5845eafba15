// Barrier: a round with no tensors, which ends once every rank has arrived.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class BarrierCollective final : public Collective {
 public:
  RoundKind kind() const override { return {4, "barrier"}; }

  absl::Status TakeArguments(const Arguments& /*arguments*/, int /*world_size*/,
                             Contribution& contribution) const override {
    return contribution.items.empty() ? absl::OkStatus()
                                      : base::Invalid("barrier takes no tensors");
  }

  absl::Status Route(SliceRouter& /*router*/) const override {
    return absl::InternalError("a barrier has no slices");
  }
};

}  // namespace

const Collective& Barrier() {
  static const BarrierCollective collective;
  return collective;
}

}  // namespace fanfold::server
