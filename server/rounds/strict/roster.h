// The contributions to one strict round, and whether they agree.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_ROSTER_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_ROSTER_H_

#include <map>
#include <vector>

#include "server/rounds/collectives/collective.h"

namespace fanfold::server {

// Not thread-safe. A contribution keeps its address for as long as the roster has it.
class Roster {
 public:
  // `ranks` are those that the round needs, in ascending order.
  Roster(const Collective& collective, std::vector<int> ranks)
      : collective_(collective), ranks_(std::move(ranks)), contributions_(ranks_.size()) {}

  // Fails if the contribution is of another kind than the round, or disagrees with one that the
  // roster has. It may be a probe.
  absl::Status Add(Contribution contribution);

  // If every rank has arrived and some have only probed, gives those their answers and forgets
  // their probes. Returns their ranks. Fails if the pool has no room for the answers.
  absl::StatusOr<std::vector<int>> AnswerProbes(uint64_t match, kernels::BufferPool& pool);

  const std::vector<int>& ranks() const { return ranks_; }

  // The index in ranks() of a rank that is there.
  size_t IndexOf(int rank) const;

  bool needs(int rank) const { return std::ranges::binary_search(ranks_, rank); }
  bool has(int rank) const { return needs(rank) && of(rank).sink != nullptr; }
  const Contribution& of(int rank) const { return contributions_[IndexOf(rank)]; }
  bool full() const { return arrived_ == ranks_.size(); }

  // The earliest of the contributions' deadlines.
  Clock::time_point deadline() const;

 private:
  absl::Status CheckParts(const Contribution& contribution);
  std::vector<uint32_t> SharedTies() const;
  int PeerOf(const Contribution& probe) const;
  std::string_view TreeFor(const Contribution& probe) const;
  size_t AnswerBytes(const Contribution& probe, size_t ties) const;
  RoundOutput AnswerFor(const Contribution& probe) const;

  const Collective& collective_;
  const std::vector<int> ranks_;
  std::vector<Contribution> contributions_;  // In the order of `ranks_`.
  size_t arrived_ = 0;
  const Contribution* first_ = nullptr;

  // By part, the first tensors that were given or expected for it.
  std::map<int, RankTensors> parts_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_ROSTER_H_
