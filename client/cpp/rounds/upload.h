// The bytes of a contribution's `chunked` tensors, and how they are cut into chunks.

#ifndef FANFOLD_CLIENT_CPP_ROUNDS_UPLOAD_H_
#define FANFOLD_CLIENT_CPP_ROUNDS_UPLOAD_H_

#include <grpcpp/support/slice.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace fanfold::internal {

// A chunk may span tensors, so that many small tensors do not take a message each.
class Upload {
 public:
  // `owner` keeps the bytes alive. Without one, the caller does so for as long as it takes chunks.
  void Add(std::span<const std::byte> bytes, const std::shared_ptr<const void>& owner);

  size_t remaining_bytes() const { return remaining_bytes_; }

  // Appends the fields `chunk_tag` and `chunk` of a serialized WorkerMessage, with the next `size`
  // bytes. That many must remain.
  void TakeChunk(uint64_t tag, size_t size, std::vector<grpc::Slice>& message);

  // Drops the bytes that remain.
  void Stop() { *this = {}; }

 private:
  struct Piece {
    std::span<const std::byte> bytes;
    // Set if gRPC may send the bytes from where they lie. Otherwise they are copied.
    std::shared_ptr<const void> owner;
  };

  // Each of these takes from 1 to `most` bytes off the front.
  std::span<const std::byte> TakeBytes(size_t most);
  grpc::Slice TakeBorrowed(size_t most);
  grpc::Slice TakeCopied(size_t most);

  std::vector<Piece> pieces_;
  size_t next_ = 0;
  size_t remaining_bytes_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ROUNDS_UPLOAD_H_
