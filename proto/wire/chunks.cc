#include "proto/wire/chunks.h"

namespace fanfold::wire {

void ChunkSender::Add(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  if (!bytes.empty()) tensors_.push_back({bytes, std::move(owner)});
}

size_t ChunkSender::unsent_bytes() const {
  size_t bytes = 0;
  for (size_t i = next_; i < tensors_.size(); ++i) bytes += tensors_[i].bytes.size();
  return bytes;
}

std::vector<ChunkSender::Unsent> ChunkSender::TakeUnsent() {
  tensors_.erase(tensors_.begin(), tensors_.begin() + std::exchange(next_, 0));
  return std::exchange(tensors_, {});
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
