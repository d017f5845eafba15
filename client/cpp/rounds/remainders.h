// A job's error feedback: what encoding has lost of each compressed tensor, kept for its next
// round.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>

#include "client/cpp/rounds/member_state.h"
#include "client/cpp/rounds/round.h"

namespace fanfold::internal {

// All-reduces share remainders if they have the same feedback key, names, dtypes and shapes. A
// fragment's steps share theirs, by name and shape. Rounds that share remainders take turns in call
// order, so that what a round is fed never depends on timing. Not thread-safe.
class Remainders {
 public:
  // The most keys of all-reduces to keep. The one that was claimed longest ago gives way.
  static constexpr size_t kMaxKeys = 1024;

  // The user is warned once this many keys differ only in their shapes, and were each claimed once.
  // A model's first step has fewer.
  static constexpr int kShapesToWarnAt = 64;

  // Puts the round in line for its remainders, if it has any. Call it in call order. One call at
  // most returns a warning for the user.
  std::optional<std::string> Claim(RoundId id, const Round& round);

  // Whether no earlier round that shares the remainders of this one is still open.
  bool IsFree(RoundId id) const;

  // Sets `remainder` and `next_remainder` of the round's items, unless an earlier call has.
  // Requires IsFree. `in_place` is for a round that is never sent again, and whose failure ends the
  // job.
  void Lend(RoundId id, Round& round, bool in_place, Memory& memory);

  // Takes the round out of line. If it succeeded, the remainders of the round that was `counted`
  // replace the old ones. That may be an earlier round with the same key, which failed.
  void Release(RoundId id, const Round& round, bool succeeded, std::optional<RoundId> counted);

 private:
  using ByName = std::unordered_map<std::string, Tensor>;
  struct Entry {
    std::deque<RoundId> line;
    ByName by_name;
    // What the first and the last of the rounds that have failed since `by_name` changed would
    // leave. The first is the one that counts when a call times out again and again.
    std::map<RoundId, ByName> unsettled;
    std::string family;  // The key, without the shapes.
    bool reused = false;
  };
  using KeyedEntries = std::list<std::pair<std::string, std::shared_ptr<Entry>>>;

  std::shared_ptr<Entry> EntryOf(const Round& round, const std::string& feedback);
  std::shared_ptr<Entry> EntryOfSteps(const std::string& fragment);
  std::optional<std::string> WarningAbout(const Entry& entry);

  std::unordered_map<std::string, std::shared_ptr<Entry>> steps_;  // By fragment.
  KeyedEntries all_reduces_;  // The most recently claimed comes first.
  std::unordered_map<std::string_view, KeyedEntries::iterator> by_key_;
  std::unordered_map<RoundId, std::shared_ptr<Entry>> claims_;
  bool warned_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_REMAINDERS_H_
