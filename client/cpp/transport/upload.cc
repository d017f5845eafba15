#include "client/cpp/transport/upload.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "fanfold/v1/rounds.pb.h"
#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {
namespace {

static_assert(int{v1::WorkerMessage::kChunkTagFieldNumber} ==
              int{v1::StreamRequest::kChunkTagFieldNumber});

// All of a message that precedes the bytes of its chunk.
std::string ChunkHeader(uint64_t tag, size_t size) {
  constexpr uint32_t kLengthDelimited = 2;
  v1::WorkerMessage message;
  message.set_chunk_tag(tag);
  std::string header = message.SerializeAsString();
  {
    google::protobuf::io::StringOutputStream stream(&header);
    google::protobuf::io::CodedOutputStream out(&stream);
    out.WriteTag(wire::kChunkField << 3 | kLengthDelimited);
    out.WriteVarint64(size);
  }
  return header;
}

}  // namespace

void Upload::Add(std::span<const std::byte> bytes, const std::shared_ptr<const void>& owner) {
  if (bytes.empty()) return;
  parts_.push_back({.piece = {bytes, owner}});
  remaining_bytes_ += bytes.size();
}

void Upload::Add(size_t size, Fill fill) {
  parts_.push_back({.fill = std::move(fill), .fill_bytes = size});
  remaining_bytes_ += size;
}

lanes::Piece Upload::TakePiece(size_t most) {
  Part& part = parts_[next_];
  if (part.fill) {
    const std::shared_ptr<std::byte[]> buffer(new std::byte[part.fill_bytes]);
    const std::span<std::byte> bytes(buffer.get(), part.fill_bytes);
    std::exchange(part.fill, nullptr)(bytes);
    part.piece = {bytes, buffer};
  }
  std::span<const std::byte>& rest = part.piece.bytes;
  const std::span<const std::byte> taken = rest.first(std::min(most, rest.size()));
  rest = rest.subspan(taken.size());
  remaining_bytes_ -= taken.size();
  if (on_taken_) on_taken_(taken.size());
  if (!rest.empty()) return {taken, part.piece.owner};
  ++next_;
  return {taken, std::move(part.piece.owner)};
}

void Upload::TakeChunk(uint64_t tag, size_t size, std::vector<grpc::Slice>& message) {
  message.emplace_back(ChunkHeader(tag, size));
  while (size > 0) {
    if (NeedsCopyInChunk(parts_[next_])) {
      message.push_back(TakeCopied(size));
    } else {
      lanes::Piece piece = TakePiece(size);
      message.push_back(wire::Borrow(piece.bytes, std::move(piece.owner)));
    }
    size -= message.back().size();
  }
}

// gRPC may hold a chunk after its call has failed, so it never borrows memory that has no owner. A
// small piece is copied too, which costs less than a slice of its own.
bool Upload::NeedsCopyInChunk(const Part& part) {
  return !part.fill && (!part.piece.owner || part.piece.bytes.size() < wire::kSmallestChunked);
}

// Pieces that follow each other share one slice.
grpc::Slice Upload::TakeCopied(size_t most) {
  size_t size = 0;
  for (size_t i = next_; i < parts_.size() && NeedsCopyInChunk(parts_[i]) && size < most; ++i) {
    size = std::min(size + parts_[i].piece.bytes.size(), most);
  }
  grpc_slice copy = grpc_slice_malloc(size);
  for (size_t done = 0; done < size;) {
    const lanes::Piece piece = TakePiece(size - done);
    std::memcpy(GRPC_SLICE_START_PTR(copy) + done, piece.bytes.data(), piece.bytes.size());
    done += piece.bytes.size();
  }
  return {copy, grpc::Slice::STEAL_REF};
}

}  // namespace fanfold::internal
