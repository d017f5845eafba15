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
  if (!destination.empty()) destinations_.push_back({total_, destination});
  total_ += destination.size();
  missing_ += destination.size();
}

std::span<std::byte> ChunkReceiver::Place(size_t offset) const {
  const auto after = std::ranges::upper_bound(destinations_, offset, {}, &Destination::offset);
  const Destination& destination = *std::prev(after);
  return destination.memory.subspan(offset - destination.offset);
}

absl::Status ChunkReceiver::Receive(ReceivedChunk& chunk, bool keep_cached) {
  if (chunk.size() > missing_) {
    return Invalid("the chunks hold ", chunk.size() - missing_,
                   " bytes more than the shapes declare");
  }
  while (chunk.size() > 0) {
    const std::span<std::byte> place = Place(total_ - missing_);
    const size_t count = std::min(place.size(), chunk.size());
    chunk.Read(place.first(count), keep_cached ? 0 : total_);
    missing_ -= count;
  }
  return absl::OkStatus();
}

}  // namespace fanfold::base
