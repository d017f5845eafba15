// A lane's frames, and the byte stream that carries them.

#ifndef FANFOLD_BASE_LANES_FRAME_H_
#define FANFOLD_BASE_LANES_FRAME_H_

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace fanfold::lanes {

inline constexpr uint64_t kMaxFrameBytes = 16 << 20;

// The header's bytes in memory are its bytes on the wire. Its padding keeps tensors aligned in the
// kernel's buffers: on AMD processors, a round over loopback takes half as long again without it.
struct FrameHeader {
  uint64_t tag = 0, offset = 0, length = 0;
  std::array<uint64_t, 5> padding{};
};
static_assert(std::endian::native == std::endian::little && sizeof(FrameHeader) == 64);

// One end of a connection that never blocks. An error, such as the peer's close, is final.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Each returns how many bytes it has moved, which is 0 if it would have had to wait.
  virtual absl::StatusOr<size_t> Read(std::span<std::byte> out) = 0;
  virtual absl::StatusOr<size_t> Write(std::span<const std::span<const std::byte>> pieces) = 0;

  // Sends what Write has buffered, and returns whether that was all.
  virtual absl::StatusOr<bool> FlushWrites() = 0;
};

// Why a reader or a writer has returned.
enum class Pause : uint8_t {
  kYield,   // It can go on at once, and lets the thread's other lanes have a turn.
  kSocket,  // It waits for the socket.
  kOwner,   // It waits for LaneGroup::Flush.
};

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_FRAME_H_
