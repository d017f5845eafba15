#include "server/rounds/strict/matcher.h"

#include <algorithm>

#include "base/status.h"

namespace fanfold::server {
namespace {

std::pair<int, uint64_t> ReceiverAndKey(const Contribution& probe) {
  return {probe.kind == kRecv ? probe.rank : *probe.peer, probe.key};
}

bool Receives(const Contribution& recv, const Contribution& send) {
  return recv.kind == kRecv && send.kind == kSend && recv.peer.value_or(send.rank) == send.rank;
}

std::string Describe(const Contribution& contribution) {
  const std::string peer = contribution.peer ? base::Cat("rank ", *contribution.peer) : "any rank";
  const bool sends = contribution.kind == kSend;
  return base::Cat(sends ? "the send from rank " : "the recv at rank ", contribution.rank,
                   sends ? " to " : " from ", peer, " with tag ", contribution.key);
}

}  // namespace

std::optional<Matcher::Waiting> Matcher::TakePartner(const Contribution& probe) {
  const auto entry = waiting_.find(ReceiverAndKey(probe));
  if (entry == waiting_.end()) return std::nullopt;
  std::list<Waiting>& others = entry->second;
  const auto found = std::ranges::find_if(others, [&](const Waiting& other) {
    return Receives(probe, other.probe) || Receives(other.probe, probe);
  });
  if (found == others.end()) return std::nullopt;
  Waiting partner = std::move(*found);
  others.erase(found);
  if (others.empty()) waiting_.erase(entry);
  return partner;
}

void Matcher::Add(Contribution probe, Clock::time_point now) {
  std::list<Waiting>& others = waiting_[ReceiverAndKey(probe)];
  others.push_back({std::move(probe), now});
}

void Matcher::ForEach(absl::FunctionRef<void(const Waiting&)> visit) const {
  for (const auto& [key, list] : waiting_) std::ranges::for_each(list, visit);
}

std::string Matcher::DescribeTimeout(const Contribution& probe) const {
  std::string other;
  ForEach([&](const Waiting& waiting) {
    if (other.empty() && waiting.probe.rank == probe.peer)
      other = base::Cat(", which waits in ", Describe(waiting.probe));
  });
  return base::Cat(Describe(probe), " timed out, with no matching call from its peer", other);
}

}  // namespace fanfold::server
