// Finds the tensors of an elastic result that need travel only once.

#ifndef FANFOLD_SERVER_ROUNDS_WEIGHTS_TIES_H_
#define FANFOLD_SERVER_ROUNDS_WEIGHTS_TIES_H_

#include <span>
#include <vector>

#include "server/rounds/core/round_output.h"

namespace fanfold::server {

// RoundResult.ties for tensors that have their data, or nothing if no two are equal. It may miss a
// tie. Its time is in proportion to the tensors' bytes.
std::vector<uint32_t> FindTies(std::span<const NamedTensor> items);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_WEIGHTS_TIES_H_
