// Messages to and from gRPC's byte buffers, with the `chunk` field kept out of protobuf, which
// would copy it. What goes over the wire is ordinary protobuf all the same.

#ifndef FANFOLD_PROTO_WIRE_FRAME_H_
#define FANFOLD_PROTO_WIRE_FRAME_H_

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/chunk_receiver.h"

namespace fanfold::wire {

// The field number of `chunk` in every stream message.
inline constexpr int kChunkField = 15;

// A received chunk, still in gRPC's buffers.
class Chunk final : public base::ReceivedChunk {
 public:
  size_t size() const override { return size_; }

 private:
  friend absl::Status ParseFrame(const grpc::ByteBuffer&, google::protobuf::MessageLite&, Chunk&);

  std::span<const std::byte> Take(size_t most) override;

  std::vector<grpc::Slice> slices_;
  size_t slice_ = 0;
  size_t offset_ = 0;  // From the start of slices_[slice_]; it may lie past that slice.
  size_t size_ = 0;
};

// Replaces `message` with all fields but the chunk, and `chunk` with that field's bytes.
absl::Status ParseFrame(const grpc::ByteBuffer& frame, google::protobuf::MessageLite& message,
                        Chunk& chunk);

// A slice of bytes that are not copied. gRPC holds `owner` for as long as it uses them.
grpc::Slice Borrow(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

// Serializes `message`, followed by `chunk` as its chunk field unless that is empty. The chunk is
// not copied: gRPC holds `owner` until it has finished with the bytes, which can be after the write
// has completed, and drops it on any thread.
grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& message,
                           std::span<const std::byte> chunk = {},
                           std::shared_ptr<const void> owner = nullptr);

// Serializes `message` into `memory`, or onto the heap if that is too small. gRPC holds `owner` as
// above.
grpc::ByteBuffer MakeFrameIn(std::span<std::byte> memory, std::shared_ptr<const void> owner,
                             const google::protobuf::MessageLite& message);

}  // namespace fanfold::wire

#endif  // FANFOLD_PROTO_WIRE_FRAME_H_
