#include "base/safetensors/checkpoint.h"

#include <zlib.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/fragments.h"
#include "base/shape.h"
#include "base/status.h"

namespace fanfold::safetensors {
namespace {

constexpr const char* kFormat = "1";
constexpr const char* kFormatKey = "fanfold_format";
constexpr const char* kVersionsKey = "fanfold_versions";
constexpr const char* kChecksumKey = "fanfold_crc32";

std::string MetadataOf(const Header& header, const char* key) {
  const auto found = header.metadata.find(key);
  return found == header.metadata.end() ? "" : found->second;
}

// Returns the key's version, or 0 if it has none that fits in int64.
uint64_t VersionOf(const nlohmann::json& versions, const std::string& key) {
  const auto found = versions.find(key);
  if (found == versions.end() || !found->is_number_unsigned()) return 0;
  return std::max<int64_t>(found->get<int64_t>(), 0);
}

}  // namespace

std::string CheckpointTensor::Key() const {
  return base::Cat(base::EscapeName(name_space), "/", name);
}

void Checksum::Add(const CheckpointTensor& tensor) {
  const std::string line = base::Cat(tensor.Key(), " ", DTypeName(tensor.dtype),
                                     base::FormatShape(tensor.shape), " ", tensor.version, "\n");
  Add(std::as_bytes(std::span(line)));
}

void Checksum::Add(std::span<const std::byte> bytes) {
  // zlib takes a null pointer as a request to start again.
  if (bytes.empty()) return;
  crc_ = crc32_z(crc_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

absl::Status Checksum::Verify(const Header& header) const {
  return MetadataOf(header, kChecksumKey) == text() ? absl::OkStatus()
                                                    : Damaged("its checksum does not match");
}

bool IsCheckpoint(const Header& header) { return header.metadata.contains(kFormatKey); }

absl::StatusOr<std::vector<CheckpointTensor>> CheckpointTensors(const Header& header) {
  if (!IsCheckpoint(header)) {
    return absl::DataLossError(
        "is damaged, or is no Fanfold checkpoint: its metadata has no fanfold_format");
  }
  if (const std::string format = MetadataOf(header, kFormatKey); format != kFormat) {
    return absl::FailedPreconditionError(
        base::Cat("has format ", base::Quote(format), ", and this program reads format ", kFormat));
  }
  const auto versions =
      nlohmann::json::parse(MetadataOf(header, kVersionsKey), nullptr, /*allow_exceptions=*/false);
  if (!versions.is_object()) return Damaged("its versions are not valid");
  std::vector<CheckpointTensor> tensors;
  for (const Entry& entry : header.entries) {
    const std::optional<DType> dtype = FindDType(entry.dtype);
    if (!dtype) return Damaged(base::Cat(base::Quote(entry.name), " has an unknown dtype"));
    const size_t slash = entry.name.find('/');
    CheckpointTensor tensor{base::UnescapeName(entry.name.substr(0, slash)),
                            entry.name.substr(slash + 1),
                            *dtype,
                            entry.shape,
                            VersionOf(versions, entry.name),
                            entry.begin,
                            entry.end};
    if (tensor.name.empty() || tensor.Key() != entry.name || tensor.version == 0)
      return Damaged(base::Cat(base::Quote(entry.name), " has no valid name or version"));
    tensors.push_back(std::move(tensor));
  }
  std::ranges::sort(tensors, {},
                    [](const CheckpointTensor& t) { return std::tie(t.name_space, t.name); });
  return tensors;
}

Header CheckpointHeader(const std::vector<CheckpointTensor>& tensors, const Checksum& checksum) {
  Header header;
  nlohmann::json versions = nlohmann::json::object();
  for (const CheckpointTensor& tensor : tensors) {
    header.entries.push_back({tensor.Key(), StoredDType(tensor.dtype), tensor.shape});
    versions[tensor.Key()] = tensor.version;
  }
  header.metadata = {
      {kFormatKey, kFormat}, {kVersionsKey, versions.dump()}, {kChecksumKey, checksum.text()}};
  return header;
}

}  // namespace fanfold::safetensors
