#include "server/rounds/collectives/collective.h"

#include "base/status.h"

namespace fanfold::server {
namespace {

absl::Status CheckWholeParts(std::string_view kind, std::string_view field, size_t tensors,
                             size_t parts) {
  if (parts == 0 ? tensors == 0 : tensors % parts == 0) return absl::OkStatus();
  return base::Invalid(field, " has ", tensors,
                       " tensors, but must have equally many for each of this rank's ", parts,
                       " parts in ", kind);
}

}  // namespace

absl::Status Collective::Validate(const Arguments& arguments, int world_size,
                                  Contribution& contribution) const {
  FANFOLD_RETURN_IF_ERROR(TakeArguments(arguments, world_size, contribution));
  base::Parts& parts = contribution.parts;
  if (has_parts()) {
    parts = base::PartsOf(static_cast<base::PartedKind>(kind().number), contribution.rank,
                          world_size, contribution.root);
  }
  if (!contribution.expected.empty() && (!has_parts() || contribution.probe))
    return base::Invalid("expected is only for the kinds with parts, and not for a probe");
  FANFOLD_RETURN_IF_ERROR(
      CheckWholeParts(kind().name, "tensors", contribution.items.size(), parts.given.size()));
  return CheckWholeParts(kind().name, "expected", contribution.expected.size(),
                         parts.received.size());
}

absl::Status Collective::TakeRoot(int root, int world_size, Contribution& contribution) {
  if (root < 0 || root >= world_size)
    return base::Invalid("root ", root, " is not from 0 to ", world_size - 1);
  contribution.root = root;
  return absl::OkStatus();
}

const Collective* FindCollective(int kind_number) {
  static const std::array all = {&AllReduce(), &Broadcast(),       &AllGather(), &Barrier(),
                                 &Reduce(),    &Gather(),          &Scatter(),   &ReduceScatter(),
                                 &AllToAll(),  &UnevenAllGather(), &Send(),      &Recv()};
  for (const Collective* collective : all) {
    if (collective->kind().number == kind_number) return collective;
  }
  return nullptr;
}

}  // namespace fanfold::server
