// Room on disk for bytes that would take too much memory.

#ifndef FANFOLD_SERVER_STORE_SPILL_FILE_H_
#define FANFOLD_SERVER_STORE_SPILL_FILE_H_

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace fanfold::server {

// A file with no name, so that neither a crash nor an error leaves it behind. Thread-safe. Every
// failure names the directory, and is RESOURCE_EXHAUSTED if the disk is full.
class SpillFile {
 public:
  // Takes all of its room at once, so a full disk shows before any byte is sent.
  static absl::StatusOr<std::shared_ptr<const SpillFile>> Create(const std::string& directory,
                                                                 int64_t bytes);

  absl::Status Write(int64_t offset, std::span<const std::byte> bytes) const;
  absl::Status Read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  SpillFile(std::string directory, base::Fd file)
      : directory_(std::move(directory)), file_(std::move(file)) {}

  const std::string directory_;
  const base::Fd file_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_SPILL_FILE_H_
