// A CUDA stream, with pinned memory through which its copies pass.

#ifndef FANFOLD_KERNELS_CUDA_STREAM_H_
#define FANFOLD_KERNELS_CUDA_STREAM_H_

#include <array>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/context.h"

namespace fanfold::kernels::cuda {

// Bytes to move between ordinary host memory and the card.
struct Transfer {
  std::byte* host = nullptr;
  CUdeviceptr device = 0;
  int64_t bytes = 0;

  // Whether this transfer follows the previous one in the same allocation, with only padding
  // between them. One copy may then carry both.
  bool follows_previous = false;

  int run = 0;  // The run that the bytes belong to. Stream does not read it.
};

// Only one thread may use a stream at a time, and it must have entered the context. The staging
// memory has two halves, so that the host fills or empties one while the other is on the bus.
class Stream {
 public:
  static constexpr int64_t kStagingBytes = 2 << 20;  // The size of each half.

  explicit Stream(const std::shared_ptr<Context>& context) : context_(context) {}

  // The kernels of a high-priority stream start ahead of other streams' waiting blocks.
  absl::Status Open(bool high_priority);

  CUstream get() const { return stream_.get(); }

  // Returns once the host's bytes have been read, which may be before they arrive.
  absl::Status Upload(std::span<const Transfer> transfers);

  // Returns once the bytes are on the host. They arrive in order. `wanted` is asked about each
  // transfer as it arrives, and if it returns false, that host memory is left as it was.
  absl::Status Download(std::span<const Transfer> transfers,
                        absl::FunctionRef<bool(const Transfer&)> wanted);

  // Waits for all queued work. Call it after a failure too, since work may still be in flight.
  absl::Status Finish();

  // Mark each timestamp in order, except kDownloaded, which Download marks. After Finish,
  // SecondsBefore gives the time from the previous timestamp to the one given.
  enum Timestamp : uint8_t { kStarted, kUploaded, kComputed, kDownloaded };
  absl::Status Mark(Timestamp timestamp);
  absl::StatusOr<double> SecondsBefore(Timestamp timestamp) const;

 private:
  using Event = Owned<CUevent, cuEventDestroy>;

  std::byte* StagingHalf(size_t chunk) const {
    return static_cast<std::byte*>(staging_.get()) + chunk % 2 * kStagingBytes;
  }

  const std::shared_ptr<Context> context_;
  Owned<CUstream, cuStreamDestroy> stream_{context_};
  Owned<void*, cuMemFreeHost> staging_{context_};
  std::array<Event, 2> copied_{Event(context_), Event(context_)};  // Each half's last copy.
  std::array<Event, 4> timestamps_{Event(context_), Event(context_), Event(context_),
                                   Event(context_)};
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_STREAM_H_
