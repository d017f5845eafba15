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

// Writes and syncs a new file.
absl::Status WriteCheckpoint(const std::filesystem::path& path, const Snapshot& snapshot,
                             const ResidentMemory& resident_memory);

// Fails with DATA_LOSS if the file is damaged. The sizes in its header are checked against its
// length before any memory is allocated.
absl::StatusOr<Snapshot> ReadCheckpoint(const std::filesystem::path& path,
                                        const ResidentMemory& resident_memory);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_STORE_CHECKPOINT_FILE_H_
