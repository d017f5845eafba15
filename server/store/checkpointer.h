// Saves the store to a state directory, and restores it from there.

#ifndef FANFOLD_SERVER_STORE_CHECKPOINTER_H_
#define FANFOLD_SERVER_STORE_CHECKPOINTER_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "server/metrics/metrics.h"
#include "server/store/resident_memory.h"
#include "server/store/step_files.h"
#include "server/store/store.h"

namespace fanfold::server {

// Thread-safe. A checkpoint is written beside the previous one, synced, and renamed over it, so a
// crash or a failure at any moment leaves a complete checkpoint.
class Checkpointer {
 public:
  using Result = absl::StatusOr<Store::Totals>;

  struct Settings {
    std::filesystem::path directory;
    absl::Duration interval = absl::InfiniteDuration();
    // How many checkpoints to keep, with the newest. 0 keeps no earlier one, and removes none.
    int keep = 0;
  };

  // Makes and locks the directory, and restores its checkpoint and its steps into the empty store.
  // A file that cannot be read is an error, and is left untouched.
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Open(const Settings& settings, Store& store,
                                                            const ResidentMemory& resident_memory,
                                                            Metrics& metrics);
  ~Checkpointer();

  // Calls `done` once all that was committed before this call is durable. Requests that wait
  // together share one checkpoint.
  void Request(std::function<void(Result)> done);

  // Calls Request, and blocks until the checkpoint is written.
  Result Save();

  // Blocks while a checkpoint is being written, which holds the tensors that it began with.
  void AwaitIdle();

  StepFiles& steps() { return steps_; }

 private:
  Checkpointer(Settings settings, base::Fd folder, base::Fd lock, Store& store,
               const ResidentMemory& resident_memory, Metrics& metrics);
  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !waiting_.empty();
  }
  absl::Status Restore();
  void Serve();
  Result Write();

  // These keep the checkpoint that is about to be replaced, and remove the oldest of those kept.
  void KeepCurrent() const;
  void RemoveOldest() const;

  const Settings settings_;
  const std::filesystem::path path_;  // Of the newest checkpoint.
  const base::Fd folder_, lock_;      // The directory itself, and its lock file.
  Store& store_;
  const ResidentMemory& resident_memory_;
  Metrics& metrics_;
  StepFiles steps_;
  std::optional<Store::Totals> saved_;

  absl::Mutex mutex_;
  std::vector<std::function<void(Result)>> waiting_ ABSL_GUARDED_BY(mutex_);
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_CHECKPOINTER_H_
