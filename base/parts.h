// Which parts of a round each rank gives and receives. Contribution in rounds.proto gives the
// table.

#ifndef FANFOLD_BASE_PARTS_H_
#define FANFOLD_BASE_PARTS_H_

#include <cstdint>
#include <vector>

namespace fanfold::base {

// The kinds of round that have parts, with their numbers in Contribution.Kind.
enum class PartedKind : uint8_t {
  kReduce = 8,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kUnevenAllGather,
  kSend,
  kRecv,
};

// The numbers of one rank's parts, in ascending order. The default suits every kind without parts.
struct Parts {
  std::vector<int> given = {0}, received = {0};
};

// `rank` must be from 0 to `world_size` - 1.
Parts PartsOf(PartedKind kind, int rank, int world_size, int root);

// The ranks between which a part of an all-to-all goes.
inline int AllToAllSender(int part, int world_size) { return part % world_size; }
inline int AllToAllReceiver(int part, int world_size) {
  return (part / world_size + part) % world_size;
}

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_PARTS_H_
