// Programs that clients have had the server keep, so that a run need not bring its program again.

#ifndef FANFOLD_SERVER_RUNTIME_KEPT_PROGRAMS_H_
#define FANFOLD_SERVER_RUNTIME_KEPT_PROGRAMS_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "kernels/compiler/plan_key.h"
#include "server/runtime/caller.h"

namespace fanfold::server {

// A program, with what every run of it would otherwise work out again.
struct KeyedProgram {
  explicit KeyedProgram(kernels::Program given);
  KeyedProgram(const KeyedProgram&) = delete;

  const kernels::Program program;
  const kernels::ProgramKey key;

  // The names of all operands of updates. Only compiling tells which of them are written.
  absl::flat_hash_set<std::string_view> maybe_updated;
};

// Thread-safe. Like the plan cache, it has a capacity of its own, outside the memory limit. Nothing
// is evicted, since a client may have sent calls that rely on it. So that there is room for those
// who come later, a client gets at most half of what the others have left.
class KeptPrograms {
 public:
  struct Entry {
    std::shared_ptr<const KeyedProgram> program;
    int64_t bytes = 0;
  };

  explicit KeptPrograms(int64_t capacity_bytes) : free_bytes_(capacity_bytes) {}

  // Returns a token that cannot be guessed, or an empty one if there is no room.
  std::string Keep(const ClientUsage& owner, Entry entry);

  // Returns an empty entry for an unknown token.
  Entry Find(std::string_view token) const;

  // Ignores a token that is not the owner's.
  void Forget(const ClientUsage& owner, std::string_view token);
  void ForgetAll(const ClientUsage& owner);

 private:
  struct Share {
    absl::flat_hash_set<std::string> tokens;
    int64_t bytes = 0;
  };

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Entry> by_token_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<const ClientUsage*, Share> shares_ ABSL_GUARDED_BY(mutex_);
  int64_t free_bytes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_KEPT_PROGRAMS_H_
