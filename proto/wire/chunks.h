// Cutting the `chunked` tensors of one call or reply into chunks, and putting them together again.

#ifndef FANFOLD_PROTO_WIRE_CHUNKS_H_
#define FANFOLD_PROTO_WIRE_CHUNKS_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "proto/wire/frame.h"

namespace fanfold::wire {

inline constexpr size_t kChunkBytes = size_t{1} << 20;

// Smaller tensors travel inside their call or reply, where a copy costs less than a message.
inline constexpr size_t kSmallestChunked = size_t{64} << 10;

class ChunkSender {
 public:
  // `owner` keeps the bytes alive, as in MakeFrame.
  void Add(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  bool done() const { return next_ == tensors_.size(); }

  // `message` with the next chunk. Requires !done().
  grpc::ByteBuffer NextFrame(const google::protobuf::MessageLite& message);

 private:
  struct Unsent {
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
  };
  std::vector<Unsent> tensors_;
  size_t next_ = 0;
};

class ChunkReceiver {
 public:
  // The next destination.size() bytes go there. The caller keeps the memory alive.
  void Expect(std::span<std::byte> destination);

  size_t missing_bytes() const { return missing_; }

  // Copies the chunk to its place. Fails, copying nothing, if it holds more than is missing.
  absl::Status Receive(Chunk& chunk);

 private:
  std::vector<std::span<std::byte>> unfilled_;
  size_t next_ = 0;
  size_t missing_ = 0;
};

}  // namespace fanfold::wire

#endif  // FANFOLD_PROTO_WIRE_CHUNKS_H_
