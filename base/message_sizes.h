// Sizes that the protocol fixes. They are here so that code without protobuf can plan by them.

#ifndef FANFOLD_BASE_MESSAGE_SIZES_H_
#define FANFOLD_BASE_MESSAGE_SIZES_H_

#include <cstddef>

namespace fanfold::base {

// The largest gRPC message that either end accepts.
inline constexpr int kMaxMessageBytes = 16 << 20;

// The most bytes of a tensor that one message carries as a chunk.
inline constexpr size_t kChunkBytes = size_t{1} << 20;

// Smaller tensors travel inside their call or reply, where a copy costs less than a message.
inline constexpr size_t kSmallestChunked = size_t{64} << 10;

// The most that a packet on a call socket holds, in either direction.
inline constexpr int kMaxPacketBytes = 128 << 10;

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_MESSAGE_SIZES_H_
