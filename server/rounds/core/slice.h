// The unit in which a round's bytes come, are reduced and go.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_SLICE_H_
#define FANFOLD_SERVER_ROUNDS_CORE_SLICE_H_

#include <cstdint>
#include <vector>

#include "base/stripes.h"
#include "kernels/core/tensor.h"

namespace fanfold::server {

// A range of memory that keeps its owner alive.
struct Bytes {
  Bytes Subrange(int64_t offset, int64_t length) const {
    return {{data, data.get() + offset}, length};
  }

  kernels::Buffer data;
  int64_t size = 0;
};

// Consecutive bytes of one stripe of one tensor.
struct Slice {
  size_t item = 0;                 // The tensor's index in its contribution.
  int64_t offset = 0, length = 0;  // In the whole tensor.
  int64_t packed_offset = 0;       // Among this server's bytes of the tensor.
  int64_t stripe = 0;              // Counts this server's stripes through all the tensors.
  bool ends_stripe = false;
};

// Walks through one server's stripes of a list of tensors, in order.
class SliceCursor {
 public:
  SliceCursor() = default;
  explicit SliceCursor(std::vector<base::TensorStripes> tensors) : tensors_(std::move(tensors)) {
    SkipFinishedTensors();
  }

  bool done() const { return item_ == tensors_.size(); }

  // What is left of the current stripe. Requires !done().
  Slice Peek() const {
    const base::TensorStripes& stripes = tensors_[item_];
    return {.item = item_,
            .offset = stripes.offset(stripe_in_tensor_) + taken_,
            .length = stripes.length(stripe_in_tensor_) - taken_,
            .packed_offset = stripe_in_tensor_ * base::kStripeBytes + taken_,
            .stripe = stripe_,
            .ends_stripe = true};
  }

  // Returns the first `length` bytes of Peek(), and moves past them.
  Slice Take(int64_t length) {
    Slice slice = Peek();
    slice.ends_stripe = length == slice.length;
    slice.length = length;
    taken_ += length;
    if (slice.ends_stripe) {
      taken_ = 0;
      ++stripe_;
      ++stripe_in_tensor_;
      SkipFinishedTensors();
    }
    return slice;
  }

 private:
  void SkipFinishedTensors() {
    for (; !done() && stripe_in_tensor_ == tensors_[item_].count(); ++item_) stripe_in_tensor_ = 0;
  }

  std::vector<base::TensorStripes> tensors_;
  size_t item_ = 0;
  int64_t stripe_ = 0, stripe_in_tensor_ = 0;
  int64_t taken_ = 0;  // Bytes of the current stripe.
};

// One server's bytes of all the tensors.
inline int64_t TotalBytes(const std::vector<base::TensorStripes>& tensors) {
  int64_t bytes = 0;
  for (const base::TensorStripes& stripes : tensors) bytes += stripes.bytes();
  return bytes;
}

// Stands for a tensor that a SliceCursor should pass over.
inline base::TensorStripes NoStripes() { return {0, 0, 1}; }

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_SLICE_H_
