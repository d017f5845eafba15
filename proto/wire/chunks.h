// Cutting the `chunked` tensors of one call or reply into chunks.

#ifndef FANFOLD_PROTO_WIRE_CHUNKS_H_
#define FANFOLD_PROTO_WIRE_CHUNKS_H_

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/message_sizes.h"
#include "proto/wire/frame.h"

namespace fanfold::wire {

using base::kChunkBytes;
using base::kSmallestChunked;

class ChunkSender {
 public:
  struct Unsent {
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  // `owner` keeps the bytes alive, as in MakeFrame.
  void Add(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  bool done() const { return next_ == tensors_.size(); }

  // These two require !done(). NextFrame serializes `message` with the next chunk.
  size_t next_size() const { return std::min(tensors_[next_].bytes.size(), kChunkBytes); }
  grpc::ByteBuffer NextFrame(const google::protobuf::MessageLite& message);

  size_t unsent_bytes() const;

  // Gives up what is left, for another transport to send.
  std::vector<Unsent> TakeUnsent();

 private:
  std::vector<Unsent> tensors_;
  size_t next_ = 0;
};

}  // namespace fanfold::wire

#endif  // FANFOLD_PROTO_WIRE_CHUNKS_H_
