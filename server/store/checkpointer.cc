#include "server/store/checkpointer.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>

#include <future>

#include "base/status.h"
#include "base/units.h"
#include "server/store/checkpoint_file.h"

namespace fanfold::server {
namespace {

constexpr const char* kCheckpointName = "checkpoint.safetensors";
constexpr const char* kPartialName = "checkpoint.partial";
constexpr const char* kLockName = "lock";

// Past this wait a checkpoint fails, so that an endless update in place cannot stall it silently.
constexpr absl::Duration kLongestWaitForUpdate = absl::Seconds(20);

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Open(
    const std::filesystem::path& directory, absl::Duration interval, Store& store,
    const ResidentMemory& resident_memory, Metrics& metrics) {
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
      directory, std::move(folder), std::move(lock), store, resident_memory, metrics));

  const std::filesystem::path path = directory / kCheckpointName;
  if (std::filesystem::symlink_status(path, error).type() !=
      std::filesystem::file_type::not_found) {
    absl::StatusOr<Snapshot> snapshot = ReadCheckpoint(path, resident_memory);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(snapshot.status(), path.string()));
    for (auto& [key, resident] : *snapshot)
      FANFOLD_RETURN_IF_ERROR(
          base::Annotate(store.Restore(key, std::move(resident)), path.string()));
    checkpointer->saved_ = store.totals();
    spdlog::info("restored {} tensors, {}, from {}", snapshot->size(),
                 base::FormatBytes(store.totals().bytes), base::Quote(path.string()));
  }
  std::filesystem::remove(directory / kPartialName, error);
  checkpointer->thread_ = std::jthread(&Checkpointer::Serve, checkpointer.get(), interval);
  return checkpointer;
}

Checkpointer::Checkpointer(std::filesystem::path directory, base::Fd folder, base::Fd lock,
                           Store& store, const ResidentMemory& resident_memory, Metrics& metrics)
    : directory_(std::move(directory)),
      folder_(std::move(folder)),
      lock_(std::move(lock)),
      store_(store),
      resident_memory_(resident_memory),
      metrics_(metrics) {}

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

void Checkpointer::Serve(absl::Duration interval) {
  while (true) {
    mutex_.LockWhenWithTimeout(absl::Condition(this, &Checkpointer::ShouldWake), interval);
    const auto waiting = std::exchange(waiting_, {});
    const bool stop = stopping_ && waiting.empty();
    mutex_.Unlock();
    if (stop) return;
    const Result result = Write();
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
  if (saved_ && saved_->generation == totals.generation &&
      std::filesystem::exists(directory_ / kCheckpointName, ignored))
    return *saved_;

  const Clock::time_point start = Clock::now();
  const absl::StatusOr<Snapshot> taken = store_.TakeSnapshot(kLongestWaitForUpdate);
  if (!taken.ok()) {
    metrics_.CountCheckpoint(false);
    return taken.status();
  }
  const Snapshot& snapshot = *taken;
  totals.tensors = std::ssize(snapshot);
  for (const auto& [key, resident] : snapshot) totals.bytes += resident.tensor.byte_count();

  const std::filesystem::path partial = directory_ / kPartialName;
  absl::Status status = WriteCheckpoint(partial, snapshot, resident_memory_);
  if (status.ok() && (rename(partial.c_str(), (directory_ / kCheckpointName).c_str()) != 0 ||
                      fsync(folder_.get()) != 0)) {
    status = absl::ErrnoToStatus(errno, "cannot rename " + partial.string());
  }
  metrics_.CountCheckpoint(status.ok());
  if (!status.ok()) {
    std::filesystem::remove(partial, ignored);
    // The codes that errno maps to, such as NOT_FOUND, mean other things to clients.
    const bool full = absl::IsResourceExhausted(status) || absl::IsOutOfRange(status);
    return full ? absl::ResourceExhaustedError(status.message())
                : absl::InternalError(status.message());
  }
  metrics_.CountStage(Stage::kCheckpoint, Clock::now() - start);
  saved_ = totals;
  return totals;
}

}  // namespace fanfold::server
