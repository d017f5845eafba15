// Tensors and results that lie whole in a worker's shared regions, and are used where they are.

#ifndef FANFOLD_SERVER_TRANSPORT_REGION_TRANSPORT_H_
#define FANFOLD_SERVER_TRANSPORT_REGION_TRANSPORT_H_

#include <cstring>
#include <vector>

#include "server/rounds/core/slice_source.h"
#include "server/transport/in_place_sink.h"

namespace fanfold::server {

class RegionSource final : public SliceSource {
 public:
  // Each buffer is a whole tensor, of which the job reads only this server's stripes.
  RegionSource(std::vector<kernels::Buffer> tensors, Metrics& metrics)
      : tensors_(std::move(tensors)), metrics_(metrics) {}

  Bytes Take(const Slice& slice) override {
    return Bytes{tensors_[slice.item]}.Subrange(slice.offset, slice.length);
  }

  void Release(const Slice& slice) override {
    metrics_.CountBytes(Traffic::kSharedIn, slice.length);
  }

  bool IsBorrowed(size_t /*item*/) const override { return true; }

 private:
  const std::vector<kernels::Buffer> tensors_;
  Metrics& metrics_;
};

class RegionSink final : public InPlaceSink {
 public:
  // Each buffer has room for a whole result tensor, and may be the input itself.
  RegionSink(std::vector<kernels::Buffer> results, std::shared_ptr<SendQueue> queue, uint64_t tag,
             Metrics& metrics)
      : InPlaceSink(std::move(queue), tag, metrics), results_(std::move(results)) {}

  void Write(const Slice& slice, int64_t offset, const Bytes& bytes) override {
    std::memmove(results_[slice.item].get() + offset, bytes.data.get(), bytes.size);
  }

 private:
  const std::vector<kernels::Buffer> results_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_REGION_TRANSPORT_H_
