// The collectives in which one rank gives each part, and its receivers get it unchanged.

#include "base/status.h"
#include "server/rounds/collectives/collective.h"

namespace fanfold::server {
namespace {

class Move : public Collective {
  absl::Status Route(SliceRouter& router) const final {
    return router.Forward(0, router.slice().offset);
  }
};

class RootedMove : public Move {
  absl::Status TakeArguments(const Arguments& arguments, int world_size,
                             Contribution& contribution) const final {
    return TakeRoot(arguments.root, world_size, contribution);
  }
};

class GatherCollective final : public RootedMove {
  RoundKind kind() const override { return {9, "gather"}; }

  std::string DescribePart(int part, int /*world_size*/) const override {
    return base::Cat("the part from rank ", part);
  }
};

class ScatterCollective final : public RootedMove {
  RoundKind kind() const override { return {10, "scatter"}; }

  std::string DescribePart(int part, int /*world_size*/) const override {
    return base::Cat("the part for rank ", part);
  }
};

class AllToAllCollective final : public Move {
  RoundKind kind() const override { return {12, "all_to_all"}; }

  std::string DescribePart(int part, int world_size) const override {
    return base::Cat("the part from rank ", base::AllToAllSender(part, world_size), " to rank ",
                     base::AllToAllReceiver(part, world_size));
  }
};

class UnevenAllGatherCollective final : public Move {
  RoundKind kind() const override { return {13, "uneven_all_gather"}; }

  std::string DescribePart(int part, int /*world_size*/) const override {
    return base::Cat("the part from rank ", part);
  }
};

// One end of a round of two ranks.
class PointToPoint final : public Move {
 public:
  explicit PointToPoint(RoundKind kind) : kind_(kind) {}

 private:
  RoundKind kind() const override { return kind_; }

  absl::Status TakeArguments(const Arguments& /*arguments*/, int world_size,
                             Contribution& contribution) const override {
    if (contribution.probe == (contribution.match != 0))
      return base::Invalid(kind_.name, " must be a probe, or else have the match that one got");
    if (!contribution.peer) {
      const bool from_any = kind_ == kRecv && contribution.probe && world_size > 1;
      return from_any ? absl::OkStatus()
                      : base::Invalid(kind_.name, " needs another rank as its peer");
    }
    const int peer = *contribution.peer;
    if (peer < 0 || peer >= world_size)
      return base::Invalid("the peer of a ", kind_.name, " is rank ", peer,
                           ", which is not from 0 to ", world_size - 1);
    if (peer == contribution.rank)
      return base::Invalid("the peer of a ", kind_.name, " is rank ", peer, " itself");
    return absl::OkStatus();
  }

  absl::Status ValidatePair(const Contribution& ours, const Contribution& theirs) const override {
    if (ours.kind != theirs.kind) return absl::OkStatus();
    return base::Invalid("rank ", ours.rank, " and rank ", theirs.rank, " both gave ",
                         ours.kind.name, " for one match");
  }

  const RoundKind kind_;
};

}  // namespace

const Collective& Gather() {
  static const GatherCollective collective;
  return collective;
}

const Collective& Scatter() {
  static const ScatterCollective collective;
  return collective;
}

const Collective& AllToAll() {
  static const AllToAllCollective collective;
  return collective;
}

const Collective& UnevenAllGather() {
  static const UnevenAllGatherCollective collective;
  return collective;
}

const Collective& Send() {
  static const PointToPoint collective(kSend);
  return collective;
}

const Collective& Recv() {
  static const PointToPoint collective(kRecv);
  return collective;
}

}  // namespace fanfold::server
