#include "kernels/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace fanfold::kernels::cuda {
namespace {

// One copy: a range of the card's memory that fits in half of the staging memory, and the parts of
// transfers that lie in it.
struct Chunk {
  CUdeviceptr start() const { return parts.front().device; }
  size_t bytes() const { return parts.back().device + parts.back().bytes - start(); }

  std::vector<Transfer> parts;
};

std::vector<Chunk> CutIntoChunks(std::span<const Transfer> transfers) {
  std::vector<Chunk> chunks;
  for (Transfer rest : transfers) {
    while (rest.bytes > 0) {
      if (chunks.empty() || !rest.follows_previous ||
          rest.device >= chunks.back().start() + Stream::kStagingBytes)
        chunks.emplace_back();
      Transfer& part = chunks.back().parts.emplace_back(rest);
      part.bytes = std::min<int64_t>(rest.bytes,
                                     chunks.back().start() + Stream::kStagingBytes - rest.device);
      rest.host += part.bytes;
      rest.device += part.bytes;
      rest.bytes -= part.bytes;
    }
  }
  return chunks;
}

}  // namespace

absl::Status Stream::Open(bool high_priority) {
  int least = 0, greatest = 0;
  FANFOLD_TRY_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest);
  FANFOLD_TRY_CUDA(cuStreamCreateWithPriority, stream_.out(), CU_STREAM_NON_BLOCKING,
                   high_priority ? greatest : least);
  FANFOLD_TRY_CUDA(cuMemHostAlloc, staging_.out(), 2 * kStagingBytes, 0);
  for (Event& event : copied_)
    FANFOLD_TRY_CUDA(cuEventCreate, event.out(), CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
  for (Event& event : timestamps_) FANFOLD_TRY_CUDA(cuEventCreate, event.out(), CU_EVENT_DEFAULT);
  return absl::OkStatus();
}

absl::Status Stream::Upload(std::span<const Transfer> transfers) {
  const std::vector<Chunk> chunks = CutIntoChunks(transfers);
  for (size_t i = 0; i < chunks.size(); ++i) {
    FANFOLD_TRY_CUDA(cuEventSynchronize, copied_[i % 2].get());
    for (const Transfer& part : chunks[i].parts)
      std::memcpy(StagingHalf(i) + (part.device - chunks[i].start()), part.host, part.bytes);
    FANFOLD_TRY_CUDA(cuMemcpyHtoDAsync, chunks[i].start(), StagingHalf(i), chunks[i].bytes(),
                     get());
    FANFOLD_TRY_CUDA(cuEventRecord, copied_[i % 2].get(), get());
  }
  return absl::OkStatus();
}

absl::Status Stream::Download(std::span<const Transfer> transfers,
                              absl::FunctionRef<bool(const Transfer&)> wanted) {
  const std::vector<Chunk> chunks = CutIntoChunks(transfers);
  const auto queue = [&](size_t i) {
    if (i == chunks.size()) return Mark(kDownloaded);
    FANFOLD_TRY_CUDA(cuMemcpyDtoHAsync, StagingHalf(i), chunks[i].start(), chunks[i].bytes(),
                     get());
    return FANFOLD_CUDA(cuEventRecord, copied_[i % 2].get(), get());
  };
  FANFOLD_RETURN_IF_ERROR(queue(0));
  for (size_t i = 0; i < chunks.size(); ++i) {
    FANFOLD_RETURN_IF_ERROR(queue(i + 1));
    FANFOLD_TRY_CUDA(cuEventSynchronize, copied_[i % 2].get());
    for (const Transfer& part : chunks[i].parts) {
      if (wanted(part))
        std::memcpy(part.host, StagingHalf(i) + (part.device - chunks[i].start()), part.bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status Stream::Finish() {
  return context_->FailDeviceOnError(FANFOLD_CUDA(cuStreamSynchronize, get()));
}

absl::Status Stream::Mark(Timestamp timestamp) {
  return FANFOLD_CUDA(cuEventRecord, timestamps_[timestamp].get(), get());
}

absl::StatusOr<double> Stream::SecondsBefore(Timestamp timestamp) const {
  float milliseconds = 0;
  FANFOLD_TRY_CUDA(cuEventElapsedTime, &milliseconds, timestamps_[timestamp - 1].get(),
                   timestamps_[timestamp].get());
  return milliseconds / 1e3;
}

}  // namespace fanfold::kernels::cuda
