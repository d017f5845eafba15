#include "server/store/spill_file.h"

#include <fcntl.h>

#include <cstdlib>

#include "base/status.h"
#include "base/units.h"
#include "server/store/checkpoint_file.h"

namespace fanfold::server {
namespace {

absl::Status SpillFailure(std::string_view what, const std::string& directory) {
  const int error = errno;
  return DiskFailure(absl::ErrnoToStatus(
      error, base::Cat("cannot ", what, " in the spill directory ", directory)));
}

// `move` is pread or pwrite. Returns false, with errno set, unless it moves all the bytes.
template <typename Move, typename Byte>
bool MoveAll(Move move, const base::Fd& file, int64_t offset, std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(move(file.get(), bytes.data(), bytes.size(), offset));
    if (count == 0) errno = EIO;
    if (count <= 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const SpillFile>> SpillFile::Create(const std::string& directory,
                                                                   int64_t bytes) {
  // O_TMPFILE would not work on NFS, or on the overlay of an older kernel's container.
  std::string path = directory + "/.fanfold-spill-XXXXXX";
  base::Fd file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid() || unlink(path.c_str()) != 0) return SpillFailure("make a file", directory);
  const std::string what = "find room for " + base::FormatBytes(bytes);
  if (bytes > 0 && TEMP_FAILURE_RETRY(fallocate(file.get(), 0, 0, bytes)) != 0 &&
      errno != EOPNOTSUPP)
    return SpillFailure(what, directory);
  return std::shared_ptr<const SpillFile>(new SpillFile(directory, std::move(file)));
}

absl::Status SpillFile::Write(int64_t offset, std::span<const std::byte> bytes) const {
  return MoveAll(pwrite, file_, offset, bytes) ? absl::OkStatus()
                                               : SpillFailure("write a file", directory_);
}

absl::Status SpillFile::Read(int64_t offset, std::span<std::byte> bytes) const {
  return MoveAll(pread, file_, offset, bytes) ? absl::OkStatus()
                                              : SpillFailure("read a file", directory_);
}

}  // namespace fanfold::server
