#include "client/cpp/rounds/upload.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "fanfold/v1/rounds.pb.h"
#include "proto/wire/chunks.h"

namespace fanfold::internal {
namespace {

// All of a WorkerMessage that precedes the bytes of its chunk.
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

// gRPC may hold a chunk after its round has failed, so it never borrows memory that has no owner.
// A small piece is copied too, which costs less than a slice of its own.
void Upload::Add(std::span<const std::byte> bytes, const std::shared_ptr<const void>& owner) {
  if (bytes.empty()) return;
  pieces_.push_back({bytes, bytes.size() >= wire::kSmallestChunked ? owner : nullptr});
  remaining_bytes_ += bytes.size();
}

void Upload::TakeChunk(uint64_t tag, size_t size, std::vector<grpc::Slice>& message) {
  message.emplace_back(ChunkHeader(tag, size));
  while (size > 0) {
    message.push_back(pieces_[next_].owner ? TakeBorrowed(size) : TakeCopied(size));
    size -= message.back().size();
  }
}

std::span<const std::byte> Upload::TakeBytes(size_t most) {
  std::span<const std::byte>& rest = pieces_[next_].bytes;
  const std::span<const std::byte> taken = rest.first(std::min(most, rest.size()));
  rest = rest.subspan(taken.size());
  if (rest.empty()) ++next_;
  remaining_bytes_ -= taken.size();
  return taken;
}

grpc::Slice Upload::TakeBorrowed(size_t most) {
  std::shared_ptr<const void> owner = pieces_[next_].owner;
  return wire::Borrow(TakeBytes(most), std::move(owner));
}

// Pieces that follow each other share one slice.
grpc::Slice Upload::TakeCopied(size_t most) {
  size_t size = 0;
  for (size_t i = next_; i < pieces_.size() && !pieces_[i].owner && size < most; ++i) {
    size = std::min(size + pieces_[i].bytes.size(), most);
  }
  grpc_slice copy = grpc_slice_malloc(size);
  for (size_t done = 0; done < size;) {
    const std::span<const std::byte> bytes = TakeBytes(size - done);
    std::memcpy(GRPC_SLICE_START_PTR(copy) + done, bytes.data(), bytes.size());
    done += bytes.size();
  }
  return {copy, grpc::Slice::STEAL_REF};
}

}  // namespace fanfold::internal
