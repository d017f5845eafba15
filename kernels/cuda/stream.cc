#include "kernels/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace fanfold::kernels::cuda {
namespace {

// One copy: a range of the card that fits a half of the staging, and the parts of pieces in it.
struct Chunk {
  CUdeviceptr start() const { return parts.front().device; }
  size_t bytes() const { return parts.back().device + parts.back().bytes - start(); }

  std::vector<Piece> parts;
};

std::vector<Chunk> CutIntoChunks(std::span<const Piece> pieces) {
  std::vector<Chunk> chunks;
  for (Piece rest : pieces) {
    while (rest.bytes > 0) {
      if (chunks.empty() || !rest.joins ||
          rest.device >= chunks.back().start() + Stream::kStagingBytes)
        chunks.emplace_back();
      Piece& part = chunks.back().parts.emplace_back(rest);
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

absl::Status Stream::Open(bool urgent) {
  int least = 0, greatest = 0;
  FANFOLD_TRY_CUDA(cuCtxGetStreamPriorityRange, &least, &greatest);
  FANFOLD_TRY_CUDA(cuStreamCreateWithPriority, stream_.out(), CU_STREAM_NON_BLOCKING,
                   urgent ? greatest : least);
  FANFOLD_TRY_CUDA(cuMemHostAlloc, staging_.out(), 2 * kStagingBytes, 0);
  for (Event& event : copied_)
    FANFOLD_TRY_CUDA(cuEventCreate, event.out(), CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
  for (Event& event : moments_) FANFOLD_TRY_CUDA(cuEventCreate, event.out(), CU_EVENT_DEFAULT);
  return absl::OkStatus();
}

absl::Status Stream::Upload(std::span<const Piece> pieces) {
  const std::vector<Chunk> chunks = CutIntoChunks(pieces);
  for (size_t i = 0; i < chunks.size(); ++i) {
    FANFOLD_TRY_CUDA(cuEventSynchronize, copied_[i % 2].get());
    for (const Piece& part : chunks[i].parts)
      std::memcpy(Half(i) + (part.device - chunks[i].start()), part.host, part.bytes);
    FANFOLD_TRY_CUDA(cuMemcpyHtoDAsync, chunks[i].start(), Half(i), chunks[i].bytes(), get());
    FANFOLD_TRY_CUDA(cuEventRecord, copied_[i % 2].get(), get());
  }
  return absl::OkStatus();
}

absl::Status Stream::Download(std::span<const Piece> pieces,
                              absl::FunctionRef<bool(const Piece&)> wanted) {
  const std::vector<Chunk> chunks = CutIntoChunks(pieces);
  const auto queue = [&](size_t i) {
    if (i == chunks.size()) return Mark(kDownloaded);
    FANFOLD_TRY_CUDA(cuMemcpyDtoHAsync, Half(i), chunks[i].start(), chunks[i].bytes(), get());
    return FANFOLD_CUDA(cuEventRecord, copied_[i % 2].get(), get());
  };
  FANFOLD_RETURN_IF_ERROR(queue(0));
  for (size_t i = 0; i < chunks.size(); ++i) {
    FANFOLD_RETURN_IF_ERROR(queue(i + 1));
    FANFOLD_TRY_CUDA(cuEventSynchronize, copied_[i % 2].get());
    for (const Piece& part : chunks[i].parts) {
      if (wanted(part))
        std::memcpy(part.host, Half(i) + (part.device - chunks[i].start()), part.bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status Stream::Finish() {
  return context_->Require(FANFOLD_CUDA(cuStreamSynchronize, get()));
}

absl::Status Stream::Mark(Moment moment) {
  return FANFOLD_CUDA(cuEventRecord, moments_[moment].get(), get());
}

absl::StatusOr<double> Stream::SecondsBefore(Moment moment) const {
  float milliseconds = 0;
  FANFOLD_TRY_CUDA(cuEventElapsedTime, &milliseconds, moments_[moment - 1].get(),
                   moments_[moment].get());
  return milliseconds / 1e3;
}

}  // namespace fanfold::kernels::cuda
