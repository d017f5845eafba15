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
    const absl::Status status = CheckSameTensors(tensors, first->second);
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

RoundOutput Roster::AnswerFor(const Contribution& probe) const {
  RoundOutput answer{.peer = probe.rank == ranks_.front() ? ranks_.back() : ranks_.front()};
  if (!collective_.has_parts()) return answer;
  for (const int part : probe.parts.received) {
    const std::span<const NamedTensor> items = parts_.at(part).items;
    answer.items.insert(answer.items.end(), items.begin(), items.end());
  }
  if (probe.parts.given.empty())
    answer.tree = of(probe.point_to_point() ? answer.peer : probe.root).tree;
  return answer;
}

std::vector<int> Roster::AnswerProbes(uint64_t match) {
  std::vector<int> answered;
  if (!full() || std::ranges::none_of(contributions_, &Contribution::probe)) return answered;
  const std::vector<uint32_t> ties = SharedTies();
  for (const Contribution& contribution : contributions_) {
    if (!contribution.probe) continue;
    auto answer = std::make_shared<RoundOutput>(AnswerFor(contribution));
    answer->match = match;
    answer->ties = ties;
    contribution.sink->Open(std::move(answer), 0);
    contribution.sink->Close();
    answered.push_back(contribution.rank);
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
