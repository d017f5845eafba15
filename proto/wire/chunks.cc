#include "proto/wire/chunks.h"

#include "base/status.h"

namespace fanfold::wire {

void ChunkSender::Add(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  if (!bytes.empty()) tensors_.push_back({bytes, std::move(owner)});
}

grpc::ByteBuffer ChunkSender::NextFrame(const google::protobuf::MessageLite& message) {
  Unsent& tensor = tensors_[next_];
  const auto chunk = tensor.bytes.first(std::min(tensor.bytes.size(), kChunkBytes));
  tensor.bytes = tensor.bytes.subspan(chunk.size());
  if (!tensor.bytes.empty()) return MakeFrame(message, chunk, tensor.owner);
  ++next_;
  return MakeFrame(message, chunk, std::move(tensor.owner));
}

void ChunkReceiver::Expect(std::span<std::byte> destination) {
  unfilled_.push_back(destination);
  missing_ += destination.size();
}

absl::Status ChunkReceiver::Receive(Chunk& chunk) {
  if (chunk.size() > missing_) {
    return base::Invalid("the chunks hold ", chunk.size() - missing_,
                         " bytes more than the shapes declare");
  }
  missing_ -= chunk.size();
  while (chunk.size() > 0) {
    std::span<std::byte>& destination = unfilled_[next_];
    const size_t count = std::min(destination.size(), chunk.size());
    chunk.Read(destination.first(count));
    destination = destination.subspan(count);
    if (destination.empty()) ++next_;
  }
  return absl::OkStatus();
}

}  // namespace fanfold::wire
