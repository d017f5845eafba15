#include "server/store/checkpoint_file.h"

#include <unistd.h>

#include <cstdio>

#include "absl/strings/numbers.h"
#include "base/safetensors/checkpoint.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

absl::Status ReadExactly(FILE* file, std::span<std::byte> bytes) {
  return bytes.empty() || fread(bytes.data(), 1, bytes.size(), file) == bytes.size()
             ? absl::OkStatus()
             : absl::ErrnoToStatus(errno != 0 ? errno : EIO, "cannot be read");
}

// Leaves the file at the end of the header.
absl::StatusOr<safetensors::Header> ReadHeader(FILE* file) {
  if (file == nullptr || fseeko(file, 0, SEEK_END) != 0)
    return absl::ErrnoToStatus(errno, "cannot be read");
  const int64_t size = ftello(file);
  rewind(file);
  std::string text(safetensors::kLengthBytes, '\0');
  text.resize(fread(text.data(), 1, text.size(), file));
  FANFOLD_ASSIGN_OR_RETURN(const int64_t length, safetensors::ParseLength(text, size));
  text.resize(length);
  FANFOLD_RETURN_IF_ERROR(ReadExactly(file, std::as_writable_bytes(std::span(text))));
  return safetensors::ParseHeader(text, size - ftello(file));
}

}  // namespace

absl::Status WriteCheckpoint(const std::filesystem::path& path, const Snapshot& snapshot,
                             const ResidentMemory& resident_memory, const Metadata& metadata) {
  std::vector<safetensors::CheckpointTensor> described;
  std::vector<const kernels::Tensor*> tensors;
  safetensors::Checksum checksum;
  for (const auto& [key, resident] : snapshot) {
    const kernels::Tensor& tensor = *tensors.emplace_back(&resident.tensor);
    described.push_back({key.name_space, key.name, tensor.dtype,
                         std::vector(tensor.shape.begin(), tensor.shape.end()), resident.version});
    checksum.Add(described.back());
    FANFOLD_RETURN_IF_ERROR(resident_memory.Read(tensor, [&](std::span<std::byte> piece) {
      checksum.Add(piece);
      return absl::OkStatus();
    }));
  }
  safetensors::Header header = safetensors::CheckpointHeader(described, checksum);
  header.metadata.insert(metadata.begin(), metadata.end());
  FANFOLD_ASSIGN_OR_RETURN(const safetensors::Layout layout, safetensors::LayOut(header));

  const File file(fopen(path.c_str(), "wbe"), fclose);
  const auto write = [&](const void* data, size_t bytes) {
    return fwrite(data, 1, bytes, file.get()) == bytes;
  };
  const auto check = [&](bool written) {
    return written ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path.string());
  };
  FANFOLD_RETURN_IF_ERROR(check(file && write(layout.prefix.data(), layout.prefix.size())));
  for (const size_t index : layout.order) {
    FANFOLD_RETURN_IF_ERROR(resident_memory.Read(*tensors[index], [&](std::span<std::byte> piece) {
      return check(write(piece.data(), piece.size()));
    }));
  }
  return check(fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0);
}

absl::Status DiskFailure(const absl::Status& status) {
  if (status.ok()) return status;
  const bool full = absl::IsResourceExhausted(status) || absl::IsOutOfRange(status);
  return full ? absl::ResourceExhaustedError(status.message())
              : absl::InternalError(status.message());
}

uint64_t CheckpointSummary::Number(const std::string& key) const {
  const auto found = metadata.find(key);
  uint64_t number = 0;
  return found != metadata.end() && absl::SimpleAtoi(found->second, &number) ? number : 0;
}

absl::StatusOr<CheckpointSummary> ReadSummary(const std::filesystem::path& path) {
  const File file(fopen(path.c_str(), "rbe"), fclose);
  FANFOLD_ASSIGN_OR_RETURN(const safetensors::Header header, ReadHeader(file.get()));
  FANFOLD_ASSIGN_OR_RETURN(const auto described, safetensors::CheckpointTensors(header));
  CheckpointSummary summary{header.metadata};
  for (const safetensors::CheckpointTensor& stored : described)
    summary.versions[{stored.name_space, stored.name}] = stored.version;
  return summary;
}

absl::StatusOr<Snapshot> ReadCheckpoint(const std::filesystem::path& path,
                                        const ResidentMemory& resident_memory) {
  const File file(fopen(path.c_str(), "rbe"), fclose);
  FANFOLD_ASSIGN_OR_RETURN(const safetensors::Header header, ReadHeader(file.get()));
  FANFOLD_ASSIGN_OR_RETURN(const auto described, safetensors::CheckpointTensors(header));
  const int64_t data_start = ftello(file.get());
  Snapshot snapshot;
  safetensors::Checksum checksum;
  for (const safetensors::CheckpointTensor& stored : described) {
    Resident& resident = snapshot[{stored.name_space, stored.name}] = {
        {stored.dtype, kernels::Shape(stored.shape.begin(), stored.shape.end())}, stored.version};
    FANFOLD_ASSIGN_OR_RETURN(resident.tensor.data, resident_memory.Allocate(resident.tensor));
    if (fseeko(file.get(), data_start + stored.begin, SEEK_SET) != 0)
      return absl::ErrnoToStatus(errno, "cannot be read");
    checksum.Add(stored);
    FANFOLD_RETURN_IF_ERROR(resident_memory.Fill(resident.tensor, [&](std::span<std::byte> piece) {
      FANFOLD_RETURN_IF_ERROR(ReadExactly(file.get(), piece));
      checksum.Add(piece);
      return absl::OkStatus();
    }));
  }
  FANFOLD_RETURN_IF_ERROR(checksum.Verify(header));
  return snapshot;
}

}  // namespace fanfold::server
