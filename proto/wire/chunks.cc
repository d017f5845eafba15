#include "proto/wire/chunks.h"

namespace fanfold::wire {

void ChunkSender::Add(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  if (!bytes.empty()) tensors_.push_back({bytes, std::move(owner)});
}

grpc::ByteBuffer ChunkSender::NextFrame(const google::protobuf::MessageLite& message) {
  Unsent& tensor = tensors_[next_];
  const auto chunk = tensor.bytes.first(next_size());
  tensor.bytes = tensor.bytes.subspan(chunk.size());
  if (!tensor.bytes.empty()) return MakeFrame(message, chunk, tensor.owner);
  ++next_;
  return MakeFrame(message, chunk, std::move(tensor.owner));
}

}  // namespace fanfold::wire
