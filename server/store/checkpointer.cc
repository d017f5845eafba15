#include "server/store/checkpointer.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <future>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/units.h"
#include "server/store/checkpoint_file.h"

namespace fanfold::server {
namespace {

constexpr const char* kCheckpointName = "checkpoint.safetensors";
constexpr const char* kPartialName = "checkpoint.partial";
constexpr const char* kLockName = "lock";

// The name of an earlier checkpoint, from the time at which it was written. These names sort by it.
constexpr const char* kKeptFormat = "checkpoint-%Y%m%dT%H%M%E6SZ.safetensors";
constexpr const char* kKeptPattern = "checkpoint-[0-9]*T[0-9]*.[0-9]*Z.safetensors";

// Each checkpoint has a higher number than those before it.
constexpr const char* kNumberKey = "fanfold_number";

// The steps whose files a checkpoint makes obsolete, separated by commas. A crash may leave those
// files, which would otherwise bring back a job that the checkpoint has removed.
constexpr const char* kCoveredKey = "fanfold_covers";

StepFiles::Steps CoveredSteps(const CheckpointSummary& checkpoint) {
  StepFiles::Steps steps;
  const auto found = checkpoint.metadata.find(kCoveredKey);
  if (found == checkpoint.metadata.end()) return steps;
  for (const auto text : absl::StrSplit(found->second, ',')) {
    if (uint64_t step = 0; absl::SimpleAtoi(text, &step)) steps.insert(step);
  }
  return steps;
}

// Past this wait a checkpoint fails, so that an endless update in place cannot stall it silently.
constexpr absl::Duration kLongestWaitForUpdate = absl::Seconds(20);

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Open(
    const Settings& settings, Store& store, const ResidentMemory& resident_memory,
    Metrics& metrics) {
  const std::filesystem::path& directory = settings.directory;
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot make " + directory.string());
  base::Fd folder(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid() || access(directory.c_str(), W_OK) != 0)
    return absl::ErrnoToStatus(errno, "cannot write to " + directory.string());
  const std::filesystem::path lock_path = directory / kLockName;
  base::Fd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!lock.valid()) return absl::ErrnoToStatus(errno, "cannot open " + lock_path.string());
  // NFS shows other hosts only the lock on a regular file. Servers of the first release lock only
  // the directory.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 || flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::ErrnoToStatus(errno, errno == EWOULDBLOCK
                                          ? directory.string() + " is in use by another server"
                                          : "cannot lock " + lock_path.string());
  }
  std::unique_ptr<Checkpointer> checkpointer(new Checkpointer(
      settings, std::move(folder), std::move(lock), store, resident_memory, metrics));
  FANFOLD_RETURN_IF_ERROR(checkpointer->Restore());
  std::filesystem::remove(directory / kPartialName, error);
  checkpointer->thread_ = std::jthread(&Checkpointer::Serve, checkpointer.get());
  return checkpointer;
}

Checkpointer::Checkpointer(Settings settings, base::Fd folder, base::Fd lock, Store& store,
                           const ResidentMemory& resident_memory, Metrics& metrics)
    : settings_(std::move(settings)),
      path_(settings_.directory / kCheckpointName),
      folder_(std::move(folder)),
      lock_(std::move(lock)),
      store_(store),
      resident_memory_(resident_memory),
      metrics_(metrics),
      steps_(settings_.directory, resident_memory) {}

absl::Status Checkpointer::Restore() {
  Snapshot snapshot;
  uint64_t number = 0;
  StepFiles::Steps covered;
  std::error_code error;
  const bool exists =
      std::filesystem::symlink_status(path_, error).type() != std::filesystem::file_type::not_found;
  if (exists) {
    const absl::StatusOr<CheckpointSummary> summary = ReadSummary(path_);
    absl::StatusOr<Snapshot> read =
        summary.ok() ? ReadCheckpoint(path_, resident_memory_) : summary.status();
    FANFOLD_RETURN_IF_ERROR(base::Annotate(read.status(), path_.string()));
    snapshot = *std::move(read);
    number = std::min<uint64_t>(summary->Number(kNumberKey), INT64_MAX / 2);
    covered = CoveredSteps(*summary);
  }
  FANFOLD_ASSIGN_OR_RETURN(const int steps, steps_.Restore(number, covered, snapshot));
  store_.NextVersion(number);
  for (auto& [key, resident] : snapshot)
    FANFOLD_RETURN_IF_ERROR(
        base::Annotate(store_.Restore(key, std::move(resident)), path_.string()));
  if (exists && steps == 0) {
    saved_ = store_.totals();
    steps_.Forget(steps_.committed(), number);
  }
  if (exists || steps > 0) {
    spdlog::info("restored {} tensors, {}, from {}{}", snapshot.size(),
                 base::FormatBytes(store_.totals().bytes),
                 base::Quote((exists ? path_ : settings_.directory).string()),
                 steps > 0 ? base::Cat(", with the later steps of ", steps, " fragment",
                                       steps > 1 ? "s" : "")
                           : "");
  }
  return absl::OkStatus();
}

Checkpointer::~Checkpointer() {
  absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

void Checkpointer::Request(std::function<void(Result)> done) {
  absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(done));
}

Checkpointer::Result Checkpointer::Save() {
  const auto promise = std::make_shared<std::promise<Result>>();
  Request([promise](Result result) { promise->set_value(std::move(result)); });
  return promise->get_future().get();
}

void Checkpointer::AwaitIdle() { const absl::MutexLock lock(&mutex_, absl::Condition(&idle_)); }

void Checkpointer::Serve() {
  while (true) {
    mutex_.LockWhenWithTimeout(absl::Condition(this, &Checkpointer::ShouldWake),
                               settings_.interval);
    const auto waiting = std::exchange(waiting_, {});
    const bool stop = stopping_ && waiting.empty();
    idle_ = stop;
    mutex_.Unlock();
    if (stop) return;
    const Result result = Write();
    mutex_.Lock();
    idle_ = true;
    mutex_.Unlock();
    if (!result.ok())
      spdlog::error("the checkpoint failed: {}", std::string(result.status().message()));
    for (const auto& done : waiting) done(result);
  }
}

Checkpointer::Result Checkpointer::Write() {
  // The generation is read before the snapshot, so that a commit in between is at worst saved
  // twice.
  Store::Totals totals{.generation = store_.totals().generation};
  std::error_code ignored;
  if (saved_ && saved_->generation == totals.generation && std::filesystem::exists(path_, ignored))
    return *saved_;

  const Clock::time_point start = Clock::now();
  const StepFiles::Steps steps = steps_.committed();
  const uint64_t number = store_.NextVersion();
  const absl::StatusOr<Snapshot> taken = store_.TakeSnapshot(kLongestWaitForUpdate);
  if (!taken.ok()) {
    metrics_.CountCheckpoint(false);
    return taken.status();
  }
  const Snapshot& snapshot = *taken;
  totals.tensors = std::ssize(snapshot);
  for (const auto& [key, resident] : snapshot) totals.bytes += resident.tensor.byte_count();

  const std::filesystem::path partial = settings_.directory / kPartialName;
  absl::Status status =
      WriteCheckpoint(partial, snapshot, resident_memory_,
                      {{kNumberKey, base::Cat(number)}, {kCoveredKey, absl::StrJoin(steps, ",")}});
  if (status.ok() && settings_.keep > 1) KeepCurrent();
  if (status.ok() && (rename(partial.c_str(), path_.c_str()) != 0 || fsync(folder_.get()) != 0))
    status = absl::ErrnoToStatus(errno, "cannot rename " + partial.string());
  metrics_.CountCheckpoint(status.ok());
  if (!status.ok()) {
    std::filesystem::remove(partial, ignored);
    return DiskFailure(status);
  }
  steps_.Forget(steps, number);
  if (settings_.keep > 0) RemoveOldest();
  metrics_.CountStage(Stage::kCheckpoint, Clock::now() - start);
  saved_ = totals;
  return totals;
}

// A second link costs no copy, and the state directory is never without its newest checkpoint.
void Checkpointer::KeepCurrent() const {
  struct stat file {};
  if (stat(path_.c_str(), &file) != 0) return;
  const std::filesystem::path kept =
      settings_.directory /
      absl::FormatTime(kKeptFormat, absl::TimeFromTimespec(file.st_mtim), absl::UTCTimeZone());
  if (link(path_.c_str(), kept.c_str()) != 0 && errno != EEXIST) {
    spdlog::error("--keep-checkpoints: cannot make the link {}: {}", base::Quote(kept.string()),
                  std::generic_category().message(errno));
  }
}

void Checkpointer::RemoveOldest() const {
  std::set<std::filesystem::path> kept;
  std::error_code ignored;
  for (const std::filesystem::path& path :
       std::filesystem::directory_iterator(settings_.directory, ignored)) {
    if (fnmatch(kKeptPattern, path.filename().c_str(), 0) == 0) kept.insert(path);
  }
  while (std::ssize(kept) >= settings_.keep)
    std::filesystem::remove(kept.extract(kept.begin()).value(), ignored);
}

}  // namespace fanfold::server
