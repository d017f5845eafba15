#include "base/parts.h"

#include <numeric>

namespace fanfold::base {

Parts PartsOf(PartedKind kind, int rank, int world_size, int root) {
  const auto first = [](int count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  };
  const auto at_root = [&](int count) { return first(rank == root ? count : 0); };
  switch (kind) {
    case PartedKind::kReduce:
      return {{0}, at_root(1)};
    case PartedKind::kGather:
      return {{rank}, at_root(world_size)};
    case PartedKind::kScatter:
      return {at_root(world_size), {rank}};
    case PartedKind::kReduceScatter:
      return {first(world_size), {rank}};
    case PartedKind::kUnevenAllGather:
      return {{rank}, first(world_size)};
    case PartedKind::kSend:
      return {{0}, {}};
    case PartedKind::kRecv:
      return {{}, {0}};
    case PartedKind::kAllToAll:
      break;
  }
  Parts parts{{}, {}};
  for (int shift = 0; shift < world_size; ++shift) {
    parts.given.push_back(shift * world_size + rank);
    parts.received.push_back(shift * world_size + (rank + world_size - shift) % world_size);
  }
  return parts;
}

}  // namespace fanfold::base
