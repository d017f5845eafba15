#include "base/chunk_receiver.h"

#include <algorithm>

#include "base/copy.h"
#include "base/status.h"

namespace fanfold::base {

void ReceivedChunk::Read(std::span<std::byte> out, size_t total) {
  while (!out.empty()) {
    const std::span<const std::byte> piece = Take(out.size());
    CopyPiece(piece, out.data(), total);
    out = out.subspan(piece.size());
  }
}

void ChunkReceiver::Expect(std::span<std::byte> destination) {
  unfilled_.push_back(destination);
  total_ += destination.size();
  missing_ += destination.size();
}

absl::Status ChunkReceiver::Receive(ReceivedChunk& chunk) {
  if (chunk.size() > missing_) {
    return Invalid("the chunks hold ", chunk.size() - missing_,
                   " bytes more than the shapes declare");
  }
  missing_ -= chunk.size();
  while (chunk.size() > 0) {
    std::span<std::byte>& destination = unfilled_[next_];
    const size_t count = std::min(destination.size(), chunk.size());
    chunk.Read(destination.first(count), total_);
    destination = destination.subspan(count);
    if (destination.empty()) ++next_;
  }
  return absl::OkStatus();
}

}  // namespace fanfold::base
