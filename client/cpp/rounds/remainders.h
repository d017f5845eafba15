// A job's error feedback: what encoding has lost of each compressed tensor, kept for its next
// round.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_

#include <deque>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

#include "client/cpp/rounds/member_state.h"
#include "client/cpp/rounds/round.h"

namespace fanfold::internal {

// All-reduces share remainders if they have the same feedback key, names, dtypes and shapes. All
// steps share theirs, by name and shape. Rounds that share remainders take turns in call order, so
// that what a round is fed never depends on timing. Not thread-safe.
class Remainders {
 public:
  // The most keys of all-reduces to keep. The one that was claimed longest ago gives way.
  static constexpr size_t kMaxKeys = 1024;

  // Puts the round in line for its remainders, if it has any. Call it in call order.
  void Claim(RoundId id, const Round& round);

  // Whether no earlier round that shares the remainders of this one is still open.
  bool IsFree(RoundId id) const;

  // Sets `remainder` and `next_remainder` of the round's items, unless an earlier call has.
  // Requires IsFree. `in_place` is for a round that is never sent again, and whose failure ends the
  // job.
  void Lend(RoundId id, Round& round, bool in_place, Memory& memory);

  // Takes the round out of line. If it was counted, its remainders replace the old ones.
  void Release(RoundId id, const Round& round, bool counted);

 private:
  struct Entry {
    std::deque<RoundId> line;
    std::unordered_map<std::string, Tensor> by_name;
  };
  using KeyedEntries = std::list<std::pair<std::string, std::shared_ptr<Entry>>>;

  std::shared_ptr<Entry> EntryOf(std::string key);

  const std::shared_ptr<Entry> steps_ = std::make_shared<Entry>();
  KeyedEntries all_reduces_;  // The most recently claimed comes first.
  std::unordered_map<std::string_view, KeyedEntries::iterator> by_key_;
  std::unordered_map<RoundId, std::shared_ptr<Entry>> claims_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_
