#include "server/store/checkpoint_file.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

using nlohmann::json;
using File = std::unique_ptr<FILE, int (*)(FILE*)>;

constexpr const char* kFormat = "1";
constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.

// By DType.
constexpr std::array<std::string_view, kAllDTypes.size()> kStoredDTypes = {
    "F32", "F64", "F16", "BF16", "I8", "U8", "I32", "I64", "BOOL"};

std::string StoredName(const Key& key) {
  return base::Cat(absl::StrReplaceAll(key.name_space, {{"%", "%25"}, {"/", "%2F"}}), "/",
                   key.name);
}

Key KeyOf(const std::string& stored) {
  const size_t slash = stored.find('/');
  return {absl::StrReplaceAll(stored.substr(0, slash), {{"%25", "%"}, {"%2F", "/"}}),
          stored.substr(slash + 1)};
}

// Over each tensor's description and bytes, in the order of the keys.
absl::StatusOr<std::string> Checksum(const Snapshot& snapshot, const Residence& residence) {
  uLong crc = 0;
  for (const auto& [key, resident] : snapshot) {
    const kernels::Tensor& tensor = resident.tensor;
    const std::string text =
        base::Cat(StoredName(key), " ", DTypeName(tensor.dtype), base::FormatShape(tensor.shape),
                  " ", resident.version, "\n");
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(text.data()), text.size());
    if (tensor.size() == 0) continue;
    FANFOLD_RETURN_IF_ERROR(residence.Read(tensor, [&](std::span<std::byte> piece) {
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(piece.data()), piece.size());
      return absl::OkStatus();
    }));
  }
  return base::Cat(crc);
}

absl::Status Damaged(std::string_view why) {
  return absl::DataLossError(base::Cat("is damaged: ", why));
}

// -1 unless it is a whole number that int64 holds. The library would cast any number.
int64_t CountIn(const json& value) {
  return value.is_number_unsigned() ? std::max<int64_t>(value.get<int64_t>(), -1) : -1;
}

// Throws json::exception if the header lacks something.
absl::StatusOr<Snapshot> ReadTensors(json header, FILE* file, int64_t data_start,
                                     int64_t data_bytes, const Residence& residence) {
  if (!header.contains("/__metadata__/fanfold_format"_json_pointer))
    return absl::DataLossError(
        "is damaged, or is no Fanfold checkpoint: its metadata has no fanfold_format");
  // Moved, since a copy recurses as deep as the file nests.
  const json metadata = std::move(header.at("__metadata__"));
  header.erase("__metadata__");
  if (const auto format = metadata.at("fanfold_format").get<std::string>(); format != kFormat) {
    return absl::FailedPreconditionError(
        base::Cat("has format ", base::Quote(format), ", and this server reads format ", kFormat));
  }
  const json versions = json::parse(metadata.at("fanfold_versions").get<std::string>());
  Snapshot snapshot;
  int64_t unclaimed = data_bytes;
  for (const auto& [name, entry] : header.items()) {
    const auto* stored = std::ranges::find(kStoredDTypes, entry.at("dtype").get<std::string>());
    if (stored == kStoredDTypes.end())
      return Damaged(base::Cat(base::Quote(name), " has an unknown dtype"));
    const DType dtype = kAllDTypes[stored - kStoredDTypes.begin()];
    kernels::Shape shape;
    for (const json& size : entry.at("shape").get_ref<const json::array_t&>())
      shape.push_back(CountIn(size));
    const int64_t begin = CountIn(entry.at("data_offsets").at(0));
    const int64_t end = CountIn(entry.at("data_offsets").at(1));
    const int64_t bytes = base::CheckedByteCount(dtype, shape).value_or(-1);
    if (begin < 0 || end < begin || end > data_bytes || end - begin != bytes || bytes > unclaimed) {
      return Damaged(
          base::Cat("the bytes of ", base::Quote(name), " do not fit its shape or the file"));
    }
    unclaimed -= bytes;
    const Key key = KeyOf(name);
    const int64_t version = CountIn(versions.at(name));
    if (key.name.empty() || StoredName(key) != name || version <= 0)
      return Damaged(base::Cat(base::Quote(name), " has no valid name or version"));
    Resident& resident = snapshot[key] = {{dtype, shape}, static_cast<uint64_t>(version)};
    FANFOLD_ASSIGN_OR_RETURN(resident.tensor.data, residence.Allocate(resident.tensor));
    const bool found = fseeko(file, data_start + begin, SEEK_SET) == 0;
    FANFOLD_RETURN_IF_ERROR(residence.Fill(resident.tensor, [&](std::span<std::byte> piece) {
      return found && fread(piece.data(), 1, piece.size(), file) == piece.size()
                 ? absl::OkStatus()
                 : absl::ErrnoToStatus(errno != 0 ? errno : EIO, "cannot be read");
    }));
  }
  if (unclaimed != 0) return Damaged("it holds bytes of no tensor");
  FANFOLD_ASSIGN_OR_RETURN(const std::string checksum, Checksum(snapshot, residence));
  if (metadata.at("fanfold_crc32") != checksum) return Damaged("its checksum does not match");
  return snapshot;
}

}  // namespace

absl::Status WriteCheckpoint(const std::filesystem::path& path, const Snapshot& snapshot,
                             const Residence& residence) {
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  std::vector<const kernels::Tensor*> order;
  json header = json::object();
  json versions = json::object();
  int64_t offset = 0;
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [key, resident] : snapshot) {
      const kernels::Tensor& tensor = resident.tensor;
      if (ElementBytes(tensor.dtype) != width) continue;
      order.push_back(&tensor);
      versions[StoredName(key)] = resident.version;
      header[StoredName(key)] = {{"dtype", kStoredDTypes[static_cast<size_t>(tensor.dtype)]},
                                 {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                                 {"data_offsets", {offset, offset + tensor.byte_count()}}};
      offset += tensor.byte_count();
    }
  }
  FANFOLD_ASSIGN_OR_RETURN(const std::string checksum, Checksum(snapshot, residence));
  header["__metadata__"] = {{"fanfold_format", kFormat},
                            {"fanfold_versions", versions.dump()},
                            {"fanfold_crc32", checksum}};
  std::string text = header.dump();
  text.resize(kernels::RoundUp(text.size(), 8), ' ');
  const uint64_t length = text.size();
  if (length > kLargestHeader)
    return absl::ResourceExhaustedError(
        "the tensors' names are more than a safetensors header can hold");

  const File file(fopen(path.c_str(), "wbe"), fclose);
  const auto write = [&](const void* data, size_t bytes) {
    return fwrite(data, 1, bytes, file.get()) == bytes;
  };
  const auto check = [&](bool written) {
    return written ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path.string());
  };
  FANFOLD_RETURN_IF_ERROR(
      check(file && write(&length, sizeof(length)) && write(text.data(), length)));
  for (const kernels::Tensor* tensor : order) {
    FANFOLD_RETURN_IF_ERROR(residence.Read(*tensor, [&](std::span<std::byte> piece) {
      return check(write(piece.data(), piece.size()));
    }));
  }
  return check(fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0);
}

absl::StatusOr<Snapshot> ReadCheckpoint(const std::filesystem::path& path,
                                        const Residence& residence) {
  const File file(fopen(path.c_str(), "rbe"), fclose);
  if (!file || fseeko(file.get(), 0, SEEK_END) != 0)
    return absl::ErrnoToStatus(errno, "cannot be read");
  const int64_t size = ftello(file.get());
  rewind(file.get());
  uint64_t length = 0;
  if (fread(&length, sizeof(length), 1, file.get()) != 1 || length > kLargestHeader ||
      sizeof(length) + length > size) {
    return Damaged("it is cut short, or is no safetensors file");
  }
  std::string text(length, '\0');
  if (fread(text.data(), 1, length, file.get()) != length)
    return absl::ErrnoToStatus(errno, "cannot be read");
  try {
    const auto data_start = static_cast<int64_t>(sizeof(length) + length);
    return ReadTensors(json::parse(text), file.get(), data_start, size - data_start, residence);
  } catch (const json::exception& error) {
    return Damaged(base::Cat("its header is not valid: ", base::Quote(error.what())));
  }
}

}  // namespace fanfold::server
