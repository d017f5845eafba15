#include "kernels/cuda/batch_runner.h"

#include <algorithm>

namespace fanfold::kernels::cuda {
namespace {

bool CancelIfStopped(Launch* launch) {
  if (launch->stop == nullptr || !*launch->stop) return false;
  launch->status = absl::CancelledError("the request was cancelled");
  return true;
}

bool OverwritesResident(const Launch* launch) {
  std::vector<std::byte*> addresses = launch->device_slots;
  std::erase(addresses, nullptr);
  std::ranges::sort(addresses);
  return std::ranges::adjacent_find(addresses) != addresses.end();
}

void FailLaunches(std::span<Launch* const> launches, const absl::Status& status) {
  for (Launch* launch : launches) launch->status.Update(status);
}

}  // namespace

absl::Status BatchRunner::Open(bool high_priority) {
  FANFOLD_RETURN_IF_ERROR(stream_.Open(high_priority));
  return blas_.Open(stream_.get());
}

void BatchRunner::Run(const CudaExecutable& executable, std::vector<Launch*> launches) {
  std::erase_if(launches, CancelIfStopped);
  absl::Status status = context_->Enter();
  status.Update(executable.status);
  if (!status.ok() || launches.empty()) return FailLaunches(launches, status);

  std::optional<BatchMemory> batch(std::in_place, executable, launches, pack_);
  // Everything that can fail for lack of memory happens before anything is written.
  for (const auto& runner : executable.runners) {
    if (const auto* module = std::get_if<std::shared_ptr<Module>>(&runner))
      status.Update((*module)->Function().status());
  }
  if (status.ok()) status = batch->Allocate(memory_, stream_.get());
  const bool started = status.ok();
  if (started) status = Queue(executable, launches, *batch);
  if (absl::Status finished = stream_.Finish(); !finished.ok()) status = std::move(finished);

  if (status.ok()) {
    status = memory_.CountTime(stream_);
    for (size_t run = 0; run < launches.size(); ++run)
      launches[run]->status.Update(executable.lowered.StatusOf(executable.plan, batch->fault(run)));
  }
  if (!started && absl::IsResourceExhausted(status) && launches.size() > 1) {
    // Retry the requests one by one, so that none is refused only because it was batched.
    batch.reset();
    for (Launch* launch : launches) Run(executable, {launch});
    return;
  }
  // A resident tensor may now be half updated, under its old version.
  if (started && !status.ok() && std::ranges::any_of(launches, OverwritesResident))
    status = context_->FailDeviceOnError(status);
  FailLaunches(launches, status);
}

absl::Status BatchRunner::Queue(const CudaExecutable& executable, std::span<Launch* const> launches,
                                const BatchMemory& batch) {
  FANFOLD_RETURN_IF_ERROR(stream_.Mark(Stream::kStarted));
  FANFOLD_RETURN_IF_ERROR(stream_.Upload(batch.uploads()));
  FANFOLD_RETURN_IF_ERROR(stream_.Mark(Stream::kUploaded));
  for (size_t run = 0; run < launches.size(); ++run) {
    if (!CancelIfStopped(launches[run]))
      FANFOLD_RETURN_IF_ERROR(QueueSteps(executable, batch.addresses(run)));
  }
  FANFOLD_RETURN_IF_ERROR(stream_.Mark(Stream::kComputed));
  return stream_.Download(batch.downloads(), [&](const Transfer& transfer) {
    return transfer.run == BatchMemory::kNoRun ||
           (launches[transfer.run]->status.ok() && batch.fault(transfer.run).code == 0);
  });
}

absl::Status BatchRunner::QueueSteps(const CudaExecutable& executable,
                                     const RunAddresses& addresses) {
  for (size_t i = 0; i < executable.runners.size(); ++i) {
    if (const auto* gemm = std::get_if<GemmPlan>(&executable.runners[i])) {
      FANFOLD_RETURN_IF_ERROR(blas_.Multiply(*gemm, addresses.slots));
      continue;
    }
    const auto& launch = std::get<KernelLaunch>(executable.lowered.steps[i]);
    if (launch.IsNeedless(addresses)) continue;
    FANFOLD_ASSIGN_OR_RETURN(CUfunction function,
                             std::get<std::shared_ptr<Module>>(executable.runners[i])->Function());
    std::vector<uint64_t> parameter = launch.Parameter(addresses);
    void* pointer = parameter.data();
    FANFOLD_TRY_CUDA(cuLaunchKernel, function, launch.blocks, 1, 1, kBlockThreads, 1, 1, 0,
                     stream_.get(), &pointer, nullptr);
  }
  return absl::OkStatus();
}

}  // namespace fanfold::kernels::cuda
