// The keys, versions and checksum that make a safetensors file a checkpoint of format 1, as
// docs/resident-tensors.md describes them. Errors are worded as in header.h.

#ifndef FANFOLD_BASE_SAFETENSORS_CHECKPOINT_H_
#define FANFOLD_BASE_SAFETENSORS_CHECKPOINT_H_

#include <cstddef>
#include <span>

#include "base/safetensors/header.h"

namespace fanfold::safetensors {

struct CheckpointTensor {
  // The tensor's name in the file: NAMESPACE/NAME, with the namespace escaped.
  std::string Key() const;

  std::string name_space;
  std::string name;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  uint64_t version = 0;
  // The byte range, as in Entry. Only reading sets it.
  int64_t begin = 0;
  int64_t end = 0;
};

// A checkpoint's CRC. Add each tensor and then its bytes, in order of namespace and then name.
class Checksum {
 public:
  void Add(const CheckpointTensor& tensor);
  void Add(std::span<const std::byte> bytes);

  std::string text() const { return std::to_string(crc_); }

  // Fails unless the header of a checkpoint has this checksum.
  absl::Status Verify(const Header& header) const;

 private:
  uint64_t crc_ = 0;
};

// Whether the header claims to be that of a checkpoint, of any format.
bool IsCheckpoint(const Header& header);

// Returns the tensors in order of namespace and then name. Fails with FAILED_PRECONDITION if the
// checkpoint has another format.
absl::StatusOr<std::vector<CheckpointTensor>> CheckpointTensors(const Header& header);

// Returns a header with an entry for each tensor, in the same order.
Header CheckpointHeader(const std::vector<CheckpointTensor>& tensors, const Checksum& checksum);

}  // namespace fanfold::safetensors

#endif  // FANFOLD_BASE_SAFETENSORS_CHECKPOINT_H_
