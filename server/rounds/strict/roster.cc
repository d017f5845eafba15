#include "server/rounds/strict/roster.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {

size_t Roster::IndexOf(int rank) const {
  // A collective has every rank, so that a rank is its own index.
  if (rank < std::ssize(ranks_) && ranks_[rank] == rank) return rank;
  return std::ranges::lower_bound(ranks_, rank) - ranks_.begin();
}

absl::Status Roster::Add(Contribution contribution) {
  if (!needs(contribution.rank) || has(contribution.rank))
    return base::Invalid("rank ", contribution.rank, " has no place in the round, or has taken it");
  if (first_ != nullptr) FANFOLD_RETURN_IF_ERROR(collective_.ValidatePair(contribution, *first_));
  if (!contribution.point_to_point() && contribution.kind != collective_.kind())
    return base::Invalid("rank ", contribution.rank, " gave ", contribution.kind.name,
                         " after a probe for ", collective_.kind().name);
  const Contribution& added = contributions_[IndexOf(contribution.rank)] = std::move(contribution);
  ++arrived_;
  if (first_ == nullptr) first_ = &added;
  return CheckParts(added);
}

absl::Status Roster::CheckParts(const Contribution& contribution) {
  const auto check = [&](int part, const RankTensors& tensors) {
    const RankTensors* any = parts_.empty() ? nullptr : &parts_.begin()->second;
    const auto [first, added] = parts_.try_emplace(part, tensors);
    if (added)
      return any == nullptr ? absl::OkStatus()
                            : CheckSameTensors(tensors, *any, /*shapes_may_differ=*/true);
    absl::Status status = CheckSameTensors(tensors, first->second);
    if (status.ok()) return status;
    const std::string name = collective_.DescribePart(part, static_cast<int>(ranks_.size()));
    return name.empty() ? status : base::Invalid("for ", name, ", ", status.message());
  };
  const auto& [given, received] = contribution.parts;
  for (size_t i = 0; i < given.size(); ++i)
    FANFOLD_RETURN_IF_ERROR(check(given[i], {contribution.rank, contribution.GivenPart(i)}));
  if (!collective_.has_parts() || contribution.probe) return absl::OkStatus();
  for (size_t i = 0; i < received.size(); ++i) {
    FANFOLD_RETURN_IF_ERROR(
        check(received[i], {contribution.rank, contribution.ExpectedPart(i), /*expected=*/true}));
  }
  return absl::OkStatus();
}

Clock::time_point Roster::deadline() const {
  return std::ranges::min_element(contributions_, {}, &Contribution::deadline)->deadline;
}

std::vector<uint32_t> Roster::SharedTies() const {
  std::vector<uint32_t> shared;
  for (const Contribution& contribution : contributions_) {
    if (!contribution.probe) return {};
    if (contribution.parts.given.empty()) continue;
    const std::vector<uint32_t>& ties = contribution.ties;
    if (shared.empty()) shared = ties;
    if (ties.empty() || ties.size() != shared.size()) return {};
    for (uint32_t i = 0; i < ties.size(); ++i) {
      if (ties[i] != shared[i]) shared[i] = i;
    }
  }
  return shared;
}

int Roster::PeerOf(const Contribution& probe) const {
  return probe.rank == ranks_.front() ? ranks_.back() : ranks_.front();
}

std::string_view Roster::TreeFor(const Contribution& probe) const {
  if (!collective_.has_parts() || !probe.parts.given.empty()) return {};
  return of(probe.point_to_point() ? PeerOf(probe) : probe.root).tree;
}

// An estimate, which counts the answer and its message.
size_t Roster::AnswerBytes(const Contribution& probe, size_t ties) const {
  size_t bytes = sizeof(RoundOutput) + TreeFor(probe).size() + sizeof(uint32_t) * ties;
  if (!collective_.has_parts()) return 2 * bytes;
  for (const int part : probe.parts.received) {
    for (const NamedTensor& item : parts_.at(part).items)
      bytes += sizeof(NamedTensor) + item.name.size() + sizeof(int64_t) * item.tensor.shape.size();
  }
  return 2 * bytes;
}

RoundOutput Roster::AnswerFor(const Contribution& probe) const {
  RoundOutput answer{.peer = PeerOf(probe), .tree = std::string(TreeFor(probe))};
  if (!collective_.has_parts()) return answer;
  for (const int part : probe.parts.received) {
    const std::span<const NamedTensor> items = parts_.at(part).items;
    answer.items.insert(answer.items.end(), items.begin(), items.end());
  }
  return answer;
}

absl::StatusOr<std::vector<int>> Roster::AnswerProbes(uint64_t match, kernels::BufferPool& pool) {
  std::vector<int> answered;
  if (!full() || std::ranges::none_of(contributions_, &Contribution::probe)) return answered;
  const std::vector<uint32_t> ties = SharedTies();
  // Every rank may be told of every rank's tensors, so all the memory is reserved first.
  std::vector<kernels::BufferPool::Reservation> memory;
  for (const Contribution& contribution : contributions_) {
    if (!contribution.probe) continue;
    FANFOLD_ASSIGN_OR_RETURN(memory.emplace_back(),
                             pool.Reserve(AnswerBytes(contribution, ties.size())));
    answered.push_back(contribution.rank);
  }
  for (size_t i = 0; i < answered.size(); ++i) {
    const Contribution& probe = of(answered[i]);
    auto answer = std::make_shared<RoundOutput>(AnswerFor(probe));
    answer->match = match;
    answer->ties = ties;
    answer->memory = std::make_shared<kernels::BufferPool::Reservation>(std::move(memory[i]));
    probe.sink->Open(std::move(answer), 0);
    probe.sink->Close();
  }

  // Ties change the tensors that follow a probe, so those are compared afresh.
  parts_.clear();
  first_ = nullptr;
  arrived_ -= answered.size();
  for (Contribution& contribution : contributions_) {
    if (contribution.probe) {
      contribution = {};
    } else {
      first_ = &contribution;
      CheckParts(contribution).IgnoreError();
    }
  }
  return answered;
}

}  // namespace fanfold::server
