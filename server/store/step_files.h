// The steps of elastic jobs that are on disk and not yet in the checkpoint, in DIR/steps.
// docs/resident-tensors.md describes the files.

#ifndef FANFOLD_SERVER_STORE_STEP_FILES_H_
#define FANFOLD_SERVER_STORE_STEP_FILES_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/store/checkpoint_file.h"

namespace fanfold::server {

// All the tensors of one fragment after one step.
struct StepState {
  Key prefix;  // The fragment's. Its next step replaces this one's file.
  Snapshot tensors;

  // The starts of the names that have no tensors but these.
  std::vector<std::string> replaced;
};

// Thread-safe, but only one step of a fragment may be written at a time.
class StepFiles {
 public:
  StepFiles(const std::filesystem::path& state_directory, const ResidentMemory& resident_memory)
      : directory_(state_directory / "steps"), resident_memory_(resident_memory) {}

  // Brings the checkpoint's `snapshot` up to date, and returns how many steps that took. Call it
  // once, first. `checkpoint` is that checkpoint's number. If the steps follow a later one, someone
  // has put an earlier checkpoint back, and they are moved aside.
  absl::StatusOr<int> Restore(uint64_t checkpoint, Snapshot& snapshot);

  // Calls `commit` once the step is durable. A failure leaves the fragment's last step on disk.
  absl::Status Write(const StepState& step, absl::FunctionRef<absl::Status()> commit);

  // A checkpoint reads the count before it takes its snapshot. Once that is durable, Forget removes
  // the files of the steps that were in the count.
  uint64_t committed_count() const;
  void Forget(uint64_t count, uint64_t checkpoint);

 private:
  struct File {
    int writers = 0;
    uint64_t count = 0;  // committed_count, just after its last step.
  };

  absl::Status Replace(const std::filesystem::path& path, const StepState& step,
                       uint64_t checkpoint) const;
  absl::Status MoveAside() const;

  const std::filesystem::path directory_;
  const ResidentMemory& resident_memory_;

  mutable absl::Mutex mutex_;
  std::map<std::filesystem::path, File> files_ ABSL_GUARDED_BY(mutex_);
  uint64_t committed_count_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t checkpoint_ ABSL_GUARDED_BY(mutex_) = 0;  // The number of the one on disk.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_STEP_FILES_H_
