// The header of a safetensors file: 8 bytes of length, then JSON. The tensors' bytes follow it, and
// moving them is left to the caller. A failure's message reads on from the file's name, as in
// "is damaged: ...".

#ifndef FANFOLD_BASE_SAFETENSORS_HEADER_H_
#define FANFOLD_BASE_SAFETENSORS_HEADER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "fanfold/dtype.h"

namespace fanfold::safetensors {

inline constexpr size_t kLengthBytes = 8;

struct Entry {
  std::string name;
  // The format's own name, such as "F32". A file may have dtypes that Fanfold lacks.
  std::string dtype;
  std::vector<int64_t> shape;
  // The range of the tensor's bytes, counted from the end of the header.
  int64_t begin = 0;
  int64_t end = 0;
};

struct Header {
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
};

std::string StoredDType(DType dtype);
std::optional<DType> FindDType(std::string_view stored);

// Returns DATA_LOSS, with "is damaged: " before the reason.
absl::Status Damaged(std::string_view why);

// The length of the JSON, from the file's first kLengthBytes and its size.
absl::StatusOr<int64_t> ParseLength(std::string_view start, int64_t file_bytes);

// Returns the entries sorted by name. It checks that their bytes fill `data_bytes` with no overlap,
// and match their shapes wherever the dtype's width is known.
absl::StatusOr<Header> ParseHeader(std::string_view text, int64_t data_bytes);

struct Layout {
  // What the file begins with: the length and the JSON.
  std::string prefix;
  // The indices of the entries, in the order in which their bytes must follow.
  std::vector<size_t> order;
};

// Chooses the entries' offsets, ignoring those given. Their dtypes must come from StoredDType, and
// their shapes must be valid.
absl::StatusOr<Layout> LayOut(const Header& header);

}  // namespace fanfold::safetensors

#endif  // FANFOLD_BASE_SAFETENSORS_HEADER_H_
