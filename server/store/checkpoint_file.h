// The checkpoint format: a safetensors file, described in docs/resident-tensors.md.

#ifndef FANFOLD_SERVER_STORE_CHECKPOINT_FILE_H_
#define FANFOLD_SERVER_STORE_CHECKPOINT_FILE_H_

#include <filesystem>
#include <map>

#include "absl/status/statusor.h"
#include "server/store/resident_memory.h"
#include "server/store/store.h"

namespace fanfold::server {

using Snapshot = std::map<Key, Resident>;

using Metadata = std::map<std::string, std::string>;

// Writes and syncs a new file, with `metadata` beside the format's own.
absl::Status WriteCheckpoint(const std::filesystem::path& path, const Snapshot& snapshot,
                             const ResidentMemory& resident_memory, const Metadata& metadata = {});

// A failure to write, with a code for a client: RESOURCE_EXHAUSTED if the disk is full, and else
// INTERNAL. The codes that errno maps to, such as NOT_FOUND, mean other things to clients.
absl::Status DiskFailure(const absl::Status& status);

struct CheckpointSummary {
  // The metadata's value as a number, or 0 if it has none.
  uint64_t Number(const std::string& key) const;

  Metadata metadata;
  std::map<Key, uint64_t> versions;
};

// Reads only the header.
absl::StatusOr<CheckpointSummary> ReadSummary(const std::filesystem::path& path);

// Fails with DATA_LOSS if the file is damaged. The sizes in its header are checked against its
// length before any memory is allocated.
absl::StatusOr<Snapshot> ReadCheckpoint(const std::filesystem::path& path,
                                        const ResidentMemory& resident_memory);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_CHECKPOINT_FILE_H_
