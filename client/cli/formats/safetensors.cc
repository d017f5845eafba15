#include "client/cli/formats/safetensors.h"

#include <map>

#include "base/safetensors/checkpoint.h"
#include "client/cli/values/convert.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

// The safetensors library's messages are written to follow a file's name, so "it" goes before them.
void RequireIntact(const absl::Status& status) {
  if (!status.ok()) internal::FailInvalid("it ", status.message());
}

template <typename T>
T RequireIntact(absl::StatusOr<T> value) {
  RequireIntact(value.status());
  return *std::move(value);
}

Tensor ReadEntry(const safetensors::Entry& entry, const Bytes& data) {
  const auto wrap = [&](DType dtype) {
    return Tensor::Wrap(dtype, entry.shape, data.view.data() + entry.begin, data.owner);
  };
  if (const std::optional<DType> dtype = safetensors::FindDType(entry.dtype)) return wrap(*dtype);
  const std::map<std::string, ForeignInteger> integers = {{"I16", ForeignInteger::kInt16},
                                                          {"U16", ForeignInteger::kUInt16},
                                                          {"U32", ForeignInteger::kUInt32},
                                                          {"U64", ForeignInteger::kUInt64}};
  const auto found = integers.find(entry.dtype);
  if (found == integers.end()) {
    internal::FailInvalid("its dtype ", base::Quote(entry.dtype), " is not supported");
  }
  return Widen(wrap(StorageDTypeOf(found->second)), found->second);
}

FileContents ReadCheckpoint(const safetensors::Header& header, const Bytes& data) {
  FileContents contents{.named = true};
  safetensors::Checksum checksum;
  for (const auto& stored : RequireIntact(safetensors::CheckpointTensors(header))) {
    const Tensor tensor =
        Tensor::Wrap(stored.dtype, stored.shape, data.view.data() + stored.begin, data.owner);
    checksum.Add(stored);
    checksum.Add(tensor.bytes());
    contents.entries.push_back({stored.Key(), [tensor] { return Operand(tensor); }});
    contents.name_spaces.push_back(stored.name_space);
  }
  RequireIntact(checksum.Verify(header));
  return contents;
}

}  // namespace

FileContents ReadSafetensors(const Bytes& file) {
  const int64_t length = RequireIntact(safetensors::ParseLength(file.view, file.view.size()));
  const Bytes data{file.view.substr(safetensors::kLengthBytes + length), file.owner};
  const safetensors::Header header = RequireIntact(safetensors::ParseHeader(
      file.view.substr(safetensors::kLengthBytes, length), data.view.size()));
  if (safetensors::IsCheckpoint(header)) return ReadCheckpoint(header, data);
  FileContents contents{.named = true};
  for (const safetensors::Entry& entry : header.entries) {
    contents.entries.push_back({entry.name, [entry, data] { return ReadEntry(entry, data); }});
  }
  return contents;
}

std::vector<Bytes> WriteSafetensors(const std::vector<NamedTensor>& tensors) {
  // Older releases of transformers refuse a file that does not name a framework.
  safetensors::Header header{.metadata = {{"format", "pt"}}};
  for (const auto& [name, tensor] : tensors) {
    header.entries.push_back({name, safetensors::StoredDType(tensor.dtype()), tensor.shape()});
  }
  safetensors::Layout layout = internal::OrThrow(safetensors::LayOut(header));
  std::vector<Bytes> pieces = {Bytes::Of(std::move(layout.prefix))};
  for (const size_t index : layout.order) pieces.push_back(Bytes::Of(tensors[index].tensor));
  return pieces;
}

}  // namespace fanfold::cli
