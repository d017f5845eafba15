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

  // It follows the piece before in one allocation, with only padding between, so one copy may
  // carry both.
  bool follows_previous = false;

  int run = 0;  // For the caller.
};

// For one thread at a time, which has entered the context. Staging has two halves, so the host
// fills or empties one while the other is on the bus.
class Stream {
 public:
  static constexpr int64_t kStagingBytes = 2 << 20;  // Each half.

  explicit Stream(const std::shared_ptr<Context>& context) : context_(context) {}

  // The kernels of an urgent stream start ahead of other streams' waiting blocks.
  absl::Status Open(bool high_priority);

  CUstream get() const { return stream_.get(); }

  // Returns once the host's bytes have been read, which may be before they arrive.
  absl::Status Upload(std::span<const Transfer> transfers);

  // Returns once the bytes are on the host. They land in order, and a piece that `wanted` refuses
  // at its turn is left as it was.
  absl::Status Download(std::span<const Transfer> transfers,
                        absl::FunctionRef<bool(const Transfer&)> wanted);

  // Waits for all that was queued. Call it after a failure too, since work may be in flight.
  absl::Status Finish();

  // Mark each in order, except kDownloaded, which Download marks. Read them after Finish.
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
