// The bytes of a message's `chunked` tensors, on their way out in chunks or on lanes.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_UPLOAD_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_UPLOAD_H_

#include <grpcpp/support/slice.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/lanes/transfer.h"

namespace fanfold::internal {

// Not thread-safe.
class Upload {
 public:
  using Fill = std::function<void(std::span<std::byte> out)>;

  // `owner` keeps the bytes alive. Without one, the caller does so for as long as it takes chunks,
  // or until the lanes have finished with the pieces.
  void Add(std::span<const std::byte> bytes, const std::shared_ptr<const void>& owner);

  // Adds `size` bytes that do not exist yet. `fill` writes them when the first of them is taken.
  void Add(size_t size, Fill fill);

  // `on_taken` gets the size of each piece as it is taken.
  void Watch(std::function<void(size_t bytes)> on_taken) { on_taken_ = std::move(on_taken); }

  size_t remaining_bytes() const { return remaining_bytes_; }

  // Appends the fields `chunk_tag` and `chunk` of a serialized StreamRequest or WorkerMessage, with
  // the next `size` bytes. That many must remain. A chunk may span tensors, so that many small
  // tensors do not take a message each.
  void TakeChunk(uint64_t tag, size_t size, std::vector<grpc::Slice>& message);

  // Takes from 1 to `most` bytes, where they lie. Some must remain.
  lanes::Piece TakePiece(size_t most);

  // Drops the bytes that remain.
  void Stop() { *this = {}; }

 private:
  struct Part {
    lanes::Piece piece;
    // Until `fill` has run and been cleared, the piece is empty and `fill_bytes` gives the size.
    Fill fill;
    size_t fill_bytes = 0;
  };

  static bool NeedsCopyInChunk(const Part& part);
  grpc::Slice TakeCopied(size_t most);

  std::vector<Part> parts_;
  size_t next_ = 0;
  size_t remaining_bytes_ = 0;
  std::function<void(size_t)> on_taken_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_UPLOAD_H_
