// Where a batch lies on the card, and what is copied there and back.

#ifndef FANFOLD_KERNELS_CUDA_BATCH_MEMORY_H_
#define FANFOLD_KERNELS_CUDA_BATCH_MEMORY_H_

#include <span>
#include <vector>

#include "kernels/cuda/card_memory.h"
#include "kernels/cuda/executable.h"

namespace fanfold::kernels::cuda {

// With `pack`, a batch is one allocation:
//
//   inputs and arguments of every run | fault records | results of every run | workspace | scratch
//   '-------------------- one upload ----------------'
//                                     '-------------- one download ---------'
//
// The runs follow each other on one stream, so they share the workspace and scratch.
class BatchMemory {
 public:
  static constexpr int kNoRun = -1;

  // The executable and the launches must outlive this object.
  BatchMemory(const CudaExecutable& executable, std::span<Launch* const> launches, bool pack)
      : executable_(executable), launches_(launches), pack_(pack) {}

  // After this call, destroy the object only once the stream has finished.
  absl::Status Allocate(CardMemory& memory, CUstream stream);

  RunAddresses addresses(size_t run) const {
    return {slots_[run], scratch_, faults_address_ + sizeof(FaultRecord) * run};
  }
  std::span<const Transfer> uploads() const { return uploads_; }

  // Each download of a result names its run. The fault records come first, so a run's fault is
  // known before its results arrive.
  std::span<const Transfer> downloads() const { return downloads_; }
  const FaultRecord& fault(size_t run) const { return faults_[run]; }

 private:
  struct Range {
    uint64_t* address;
    int64_t bytes;
    std::byte* host = nullptr;
    bool upload = false, download = false;
    int run = kNoRun;
  };

  std::vector<Range> ListRanges();
  absl::Status Place(std::span<const Range> ranges, CardMemory& memory, CUstream stream);

  const CudaExecutable& executable_;
  const std::span<Launch* const> launches_;
  const bool pack_;

  std::vector<Buffer> allocations_;
  std::vector<std::vector<uint64_t>> slots_;  // By run.
  uint64_t workspace_ = 0, scratch_ = 0, faults_address_ = 0;
  std::vector<FaultRecord> faults_;
  std::vector<Transfer> uploads_, downloads_;
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_BATCH_MEMORY_H_
