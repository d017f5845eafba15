// The sends and receives of a strict job that have no partner yet.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_MATCHER_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_MATCHER_H_

#include <list>
#include <map>
#include <optional>

#include "absl/functional/function_ref.h"
#include "server/rounds/core/contribution.h"

namespace fanfold::server {

// Pairs each probe with the oldest one that suits it, so the sends from one rank to another with
// one key are received in order. Not thread-safe.
class Matcher {
 public:
  struct Waiting {
    Contribution probe;
    Clock::time_point since;
  };

  // Removes and returns the probe's partner, if one is waiting.
  std::optional<Waiting> TakePartner(const Contribution& probe);
  void Add(Contribution probe, Clock::time_point now);

  bool empty() const { return waiting_.empty(); }
  void Clear() { waiting_.clear(); }
  void ForEach(absl::FunctionRef<void(const Waiting&)> visit) const;

  // Names the probe, and a call of its peer's that may have been meant for it.
  std::string DescribeTimeout(const Contribution& probe) const;

 private:
  // By receiver and key, oldest first. No list is empty.
  std::map<std::pair<int, uint64_t>, std::list<Waiting>> waiting_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_MATCHER_H_
