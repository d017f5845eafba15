// Tensors that came inside their contribution's message.

#ifndef FANFOLD_SERVER_TRANSPORT_INLINE_SOURCE_H_
#define FANFOLD_SERVER_TRANSPORT_INLINE_SOURCE_H_

#include <vector>

#include "server/rounds/core/slice_source.h"

namespace fanfold::server {

class InlineSource final : public SliceSource {
 public:
  // Each buffer holds this server's stripes of one tensor, packed. It is null for a tensor that has
  // no elements, as when a rank only receives a broadcast.
  explicit InlineSource(std::vector<kernels::Buffer> tensors) : tensors_(std::move(tensors)) {}

  Bytes Take(const Slice& slice) override {
    const Bytes tensor{tensors_[slice.item]};
    return tensor.data != nullptr ? tensor.Subrange(slice.packed_offset, slice.length) : tensor;
  }

  kernels::Buffer WholeTensor(size_t item) const override { return tensors_[item]; }

 private:
  const std::vector<kernels::Buffer> tensors_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_INLINE_SOURCE_H_
