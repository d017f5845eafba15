#include "server/store/step_files.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "base/fd.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFollowsKey = "fanfold_follows";
constexpr const char* kReplacesKey = "fanfold_replaces_";

// No name that a user chose becomes a path.
std::string FileNameOf(const Key& prefix) {
  const std::string text = base::Cat(prefix.name_space.size(), ":", prefix.name_space, prefix.name);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString(digest) + ".safetensors";
}

absl::Status SyncDirectory(const fs::path& directory) {
  const base::Fd folder(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid() && fsync(folder.get()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot sync " + directory.string());
}

uint64_t HighestVersion(const CheckpointSummary& step) {
  uint64_t highest = 0;
  for (const auto& [key, version] : step.versions) highest = std::max(highest, version);
  return highest;
}

// Takes the tensors that a step file replaces out of the snapshot, unless one of them is as new as
// the step. Returns whether it did.
bool RemoveIfOlder(const CheckpointSummary& step, Snapshot& snapshot) {
  std::vector<Key> replaced;
  const uint64_t newest = HighestVersion(step);
  for (const auto& [key, version] : step.versions) {
    if (snapshot.contains(key)) replaced.push_back(key);
  }
  for (const auto& [name, start] : step.metadata) {
    if (!name.starts_with(kReplacesKey) || step.versions.empty()) continue;
    const Key prefix{step.versions.begin()->first.name_space, start};
    for (auto it = snapshot.lower_bound(prefix);
         it != snapshot.end() && it->first.StartsWith(prefix); ++it)
      replaced.push_back(it->first);
  }
  if (std::ranges::any_of(replaced,
                          [&](const Key& key) { return snapshot[key].version >= newest; }))
    return false;
  for (const Key& key : replaced) snapshot.erase(key);
  return true;
}

}  // namespace

absl::StatusOr<int> StepFiles::Restore(uint64_t checkpoint, const Steps& covered,
                                       Snapshot& snapshot) {
  const absl::MutexLock lock(&mutex_);
  checkpoint_ = checkpoint;
  std::map<fs::path, CheckpointSummary> summaries;
  std::error_code error, ignored;
  for (const fs::path& path : fs::directory_iterator(directory_, error)) {
    if (path.extension() == ".partial") fs::remove(path, ignored);
    if (path.extension() != ".safetensors") continue;
    absl::StatusOr<CheckpointSummary> summary = ReadSummary(path);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(summary.status(), path.string()));
    if (summary->Number(kFollowsKey) > checkpoint) {
      FANFOLD_RETURN_IF_ERROR(MoveAside());
      return 0;
    }
    summaries.emplace(path, *std::move(summary));
  }
  if (error && error != std::errc::no_such_file_or_directory)
    return absl::ErrnoToStatus(error.value(), "cannot read " + directory_.string());

  int restored = 0;
  for (const auto& [path, summary] : summaries) {
    files_[path].step = HighestVersion(summary);
    if (covered.contains(files_[path].step) || !RemoveIfOlder(summary, snapshot)) continue;
    absl::StatusOr<Snapshot> step = ReadCheckpoint(path, resident_memory_);
    FANFOLD_RETURN_IF_ERROR(base::Annotate(step.status(), path.string()));
    snapshot.merge(*step);
    ++restored;
  }
  return restored;
}

absl::Status StepFiles::MoveAside() const {
  const std::string aside =
      directory_.string() + absl::FormatTime("-%Y%m%dT%H%M%E6SZ", absl::Now(), absl::UTCTimeZone());
  if (rename(directory_.c_str(), aside.c_str()) != 0)
    return absl::ErrnoToStatus(errno, "cannot rename " + directory_.string());
  spdlog::warn("the steps on disk follow a later checkpoint than this one, and were moved to {}",
               base::Quote(aside));
  return SyncDirectory(directory_.parent_path());
}

absl::Status StepFiles::Write(const StepState& step, absl::FunctionRef<absl::Status()> commit) {
  const fs::path path = directory_ / FileNameOf(step.prefix);
  absl::ReleasableMutexLock starting(&mutex_);
  ++files_[path].writers;
  const uint64_t checkpoint = checkpoint_;
  starting.Release();

  absl::Status status = DiskFailure(Replace(path, step, checkpoint));

  // Whoever hears of the commit must find the step among the committed ones.
  const absl::MutexLock lock(&mutex_);
  if (status.ok()) status = commit();
  File& file = files_[path];
  --file.writers;
  if (!status.ok()) return status;
  for (const auto& [key, resident] : step.tensors)
    file.step = std::max(file.step, resident.version);
  return status;
}

absl::Status StepFiles::Replace(const fs::path& path, const StepState& step,
                                uint64_t checkpoint) const {
  if (mkdir(directory_.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return absl::ErrnoToStatus(errno, "cannot make " + directory_.string());
  Metadata metadata = {{kFollowsKey, base::Cat(checkpoint)}};
  for (size_t i = 0; i < step.replaced.size(); ++i)
    metadata[base::Cat(kReplacesKey, i)] = step.replaced[i];
  const fs::path partial = fs::path(path).replace_extension(".partial");
  absl::Status status = WriteCheckpoint(partial, step.tensors, resident_memory_, metadata);
  // The folder itself may be new. Syncing a directory that has not changed costs little.
  if (status.ok()) status = SyncDirectory(directory_.parent_path());
  if (status.ok() && rename(partial.c_str(), path.c_str()) != 0)
    status = absl::ErrnoToStatus(errno, "cannot rename " + partial.string());
  if (status.ok()) return SyncDirectory(directory_);
  unlink(partial.c_str());
  return status;
}

StepFiles::Steps StepFiles::committed() const {
  const absl::MutexLock lock(&mutex_);
  Steps steps;
  for (const auto& [path, file] : files_) steps.insert(file.step);
  return steps;
}

void StepFiles::Forget(const Steps& covered, uint64_t checkpoint) {
  const absl::MutexLock lock(&mutex_);
  checkpoint_ = checkpoint;
  std::erase_if(files_, [&](const auto& entry) {
    const auto& [path, file] = entry;
    return file.writers == 0 && covered.contains(file.step) &&
           (unlink(path.c_str()) == 0 || errno == ENOENT);
  });
  // The next checkpoint will not list the files, so a power cut must not bring them back.
  if (!covered.empty()) SyncDirectory(directory_).IgnoreError();
}

}  // namespace fanfold::server
