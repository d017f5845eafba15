#include "proto/wire/frame.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <array>

#include "base/status.h"

namespace fanfold::wire {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr uint32_t kChunkTag = kChunkField << 3 | WireFormatLite::WIRETYPE_LENGTH_DELIMITED;

class SliceInput final : public google::protobuf::io::ZeroCopyInputStream {
 public:
  explicit SliceInput(std::span<const grpc::Slice> slices) : rest_(slices) {}

  bool Next(const void** data, int* size) override {
    if (unread_ == 0) {
      if (rest_.empty()) return false;
      end_ = rest_.front().end();
      unread_ = static_cast<int>(rest_.front().size());
      rest_ = rest_.subspan(1);
    }
    *data = end_ - unread_;
    *size = std::exchange(unread_, 0);
    position_ += *size;
    return true;
  }
  void BackUp(int count) override {
    unread_ = count;
    position_ -= count;
  }
  bool Skip(int count) override {
    const void* data = nullptr;
    for (int size = 0; count > 0; count -= size) {
      if (!Next(&data, &size)) return false;
    }
    if (count < 0) BackUp(-count);
    return true;
  }
  int64_t ByteCount() const override { return position_; }

 private:
  std::span<const grpc::Slice> rest_;
  const uint8_t* end_ = nullptr;
  int unread_ = 0;
  int64_t position_ = 0;
};

}  // namespace

grpc::Slice Borrow(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  return {const_cast<std::byte*>(bytes.data()), bytes.size(),
          [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner))};
}

std::span<const std::byte> Chunk::Take(size_t most) {
  while (offset_ >= slices_[slice_].size()) offset_ -= slices_[slice_++].size();
  const size_t count = std::min(most, slices_[slice_].size() - offset_);
  const std::span piece(slices_[slice_].begin() + offset_, count);
  offset_ += count;
  size_ -= count;
  return std::as_bytes(piece);
}

absl::Status ParseFrame(const grpc::ByteBuffer& frame, google::protobuf::MessageLite& message,
                        Chunk& chunk) {
  const auto malformed = [&] { return base::Invalid("not a valid ", message.GetTypeName()); };
  message.Clear();
  chunk.slice_ = chunk.offset_ = chunk.size_ = 0;
  if (!frame.Dump(&chunk.slices_).ok()) return malformed();

  // One reader finds the chunk field, and a second gives protobuf what lies on either side of it.
  SliceInput scanned(chunk.slices_);
  CodedInputStream scanner(&scanned);
  SliceInput parsed(chunk.slices_);
  const auto merge_up_to = [&](int end) {
    const auto count = static_cast<int>(end - parsed.ByteCount());
    return count == 0 || message.MergeFromBoundedZeroCopyStream(&parsed, count);
  };
  const auto length = static_cast<int>(frame.Length());
  while (scanner.CurrentPosition() < length) {
    const int start = scanner.CurrentPosition();
    const uint32_t tag = scanner.ReadTag();
    if (tag != kChunkTag) {
      if (!WireFormatLite::SkipField(&scanner, tag)) return malformed();
      continue;
    }
    int size = 0;
    if (!scanner.ReadVarintSizeAsInt(&size)) return malformed();
    chunk.offset_ = scanner.CurrentPosition();
    if (!scanner.Skip(size) || !merge_up_to(start)) return malformed();
    chunk.size_ = size;
    parsed.Skip(scanner.CurrentPosition() - start);
  }
  return merge_up_to(length) ? absl::OkStatus() : malformed();
}

grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& message,
                           std::span<const std::byte> chunk, std::shared_ptr<const void> owner) {
  const size_t prefix = chunk.empty() ? 0 : 1 + CodedOutputStream::VarintSize64(chunk.size());
  grpc_slice head = grpc_slice_malloc(message.ByteSizeLong() + prefix);
  uint8_t* end = message.SerializeWithCachedSizesToArray(GRPC_SLICE_START_PTR(head));
  std::array<grpc::Slice, 2> slices;
  if (!chunk.empty()) {
    CodedOutputStream::WriteVarint64ToArray(chunk.size(),
                                            CodedOutputStream::WriteTagToArray(kChunkTag, end));
    slices[1] = Borrow(chunk, std::move(owner));
  }
  slices[0] = grpc::Slice(head, grpc::Slice::STEAL_REF);
  return {slices.data(), chunk.empty() ? 1U : 2U};
}

grpc::ByteBuffer MakeFrameIn(std::span<std::byte> memory, std::shared_ptr<const void> owner,
                             const google::protobuf::MessageLite& message) {
  const size_t size = message.ByteSizeLong();
  if (size > memory.size()) return MakeFrame(message);
  message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(memory.data()));
  const grpc::Slice slice = Borrow(memory.first(size), std::move(owner));
  return {&slice, 1};
}

}  // namespace fanfold::wire
