// The steps of elastic jobs that are on disk and not yet in the checkpoint, in DIR/steps.
// docs/resident-tensors.md describes the files.

#ifndef FANFOLD_SERVER_STORE_STEP_FILES_H_
#define FANFOLD_SERVER_STORE_STEP_FILES_H_

#include <filesystem>
#include <map>
#include <set>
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

  // A step is known by the highest version in its file.
  using Steps = std::set<uint64_t>;

  // Brings the checkpoint's `snapshot` up to date, and returns how many steps that took. Call it
  // once, first. `checkpoint` is that checkpoint's number, and `covered` has the steps that came
  // before it. If the steps follow a later one, someone has put an earlier checkpoint back, and
  // they are moved aside.
  absl::StatusOr<int> Restore(uint64_t checkpoint, const Steps& covered, Snapshot& snapshot);

  // Calls `commit` once the step is durable. After a failure the fragment's file is whole. It has
  // the last step, or this one if only the sync of the folder failed.
  absl::Status Write(const StepState& step, absl::FunctionRef<absl::Status()> commit);

  // A checkpoint asks for the committed steps before it takes its snapshot. Once that is durable,
  // Forget removes their files.
  Steps committed() const;
  void Forget(const Steps& covered, uint64_t checkpoint);

 private:
  struct File {
    int writers = 0;
    uint64_t step = 0;  // The last to be committed.
  };

  absl::Status Replace(const std::filesystem::path& path, const StepState& step,
                       uint64_t checkpoint) const;
  absl::Status MoveAside() const;

  const std::filesystem::path directory_;
  const ResidentMemory& resident_memory_;

  mutable absl::Mutex mutex_;
  std::map<std::filesystem::path, File> files_ ABSL_GUARDED_BY(mutex_);
  uint64_t checkpoint_ ABSL_GUARDED_BY(mutex_) = 0;  // The number of the one on disk.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_STEP_FILES_H_
