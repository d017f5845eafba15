// Assembles tensors from the chunks that carry their bytes.

#ifndef FANFOLD_BASE_CHUNK_RECEIVER_H_
#define FANFOLD_BASE_CHUNK_RECEIVER_H_

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"

namespace fanfold::base {

// The unread bytes of a received chunk, which need not be contiguous.
class ReceivedChunk {
 public:
  virtual ~ReceivedChunk() = default;

  virtual size_t size() const = 0;

  // Moves the first out.size() bytes, which must be there, to `out`. `total` is as in CopyPiece.
  void Read(std::span<std::byte> out, size_t total = 0);

 private:
  // Consumes and returns 1 to `most` bytes, which stay valid as long as the chunk does.
  virtual std::span<const std::byte> Take(size_t most) = 0;
};

class ContiguousChunk final : public ReceivedChunk {
 public:
  explicit ContiguousChunk(std::span<const std::byte> bytes) : bytes_(bytes) {}

  size_t size() const override { return bytes_.size(); }

 private:
  std::span<const std::byte> Take(size_t most) override {
    const std::span<const std::byte> taken = bytes_.first(std::min(most, bytes_.size()));
    bytes_ = bytes_.subspan(taken.size());
    return taken;
  }

  std::span<const std::byte> bytes_;
};

class ChunkReceiver {
 public:
  // Appends a destination for the bytes to come. The caller keeps its memory alive.
  void Expect(std::span<std::byte> destination);

  size_t total_bytes() const { return total_; }
  size_t missing_bytes() const { return missing_; }

  // Copies the chunk to the destinations. Fails, copying nothing, if it has too many bytes.
  // `keep_cached` is for bytes that are about to be read, however many more will follow.
  absl::Status Receive(ReceivedChunk& chunk, bool keep_cached = false);

  // For bytes that come in another way. Place gives the memory from `offset` in the joined
  // destinations to the end of that one, and any number of threads may call it at once.
  std::span<std::byte> Place(size_t offset) const;
  void MarkFilled() { missing_ = 0; }

 private:
  struct Destination {
    size_t offset;
    std::span<std::byte> memory;
  };

  std::vector<Destination> destinations_;
  size_t total_ = 0;
  size_t missing_ = 0;
};

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_CHUNK_RECEIVER_H_
