#include "server/transport/pipe_transport.h"

#include <cstring>

namespace fanfold::server {
namespace {

bool StartsStripe(const Slice& slice) { return slice.offset % base::kStripeBytes == 0; }

}  // namespace

// A stripe arrives whole, so the rest of one that has been started is always there.
int64_t PipeTransport::ArrivedBytes(const Slice& next) const {
  return !StartsStripe(next) || pipe_->HasFilledSlot() ? next.length : 0;
}

bool PipeTransport::IsCutOff(const Slice& next) const {
  return StartsStripe(next) && pipe_->IsExhausted();
}

Bytes PipeTransport::Take(const Slice& slice) {
  if (StartsStripe(slice)) slots_[slice.stripe % slots_.size()] = pipe_->TakeSlot();
  return {{pipe_, Locate(slice, slice.offset)}, slice.length};
}

void PipeTransport::Write(const Slice& slice, int64_t offset, const Bytes& bytes) {
  std::memcpy(Locate(slice, offset), bytes.data.get(), bytes.size);
}

void PipeTransport::Release(const Slice& slice) {
  metrics_.CountBytes(Traffic::kSharedIn, slice.length);
  if (slice.ends_stripe) pipe_->ReturnSlot();
}

std::byte* PipeTransport::Locate(const Slice& slice, int64_t offset) const {
  return slots_[slice.stripe % slots_.size()] + offset % base::kStripeBytes;
}

}  // namespace fanfold::server
