#include "kernels/cuda/card_memory.h"

#include "base/refusal.h"
#include "base/units.h"

namespace fanfold::kernels::cuda {

absl::Status CardMemory::Open(int64_t limit_bytes) {
  absl::MutexLock lock(&mutex_);
  FANFOLD_RETURN_IF_ERROR(copies_.Open(/*high_priority=*/false));
  FANFOLD_TRY_CUDA(cuStreamCreateWithPriority, allocations_.out(), CU_STREAM_NON_BLOCKING, 0);
  size_t free = 0, total = 0;
  FANFOLD_TRY_CUDA(cuMemGetInfo, &free, &total);
  if (limit_bytes > total) {
    return base::Invalid("--device-memory-limit is ", base::FormatBytes(limit_bytes), ", and ",
                         context_->name(), " has ", base::FormatBytes(total));
  }
  limit_ = limit_bytes > 0 ? limit_bytes : static_cast<int64_t>(free / 10 * 9);

  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = context_->device();
  FANFOLD_TRY_CUDA(cuMemPoolCreate, pool_.out(), &properties);
  // By default the pool gives all idle memory back at every wait, and may reuse a block by making
  // one stream wait for another.
  cuuint64_t kept = limit_;
  int no = 0;
  FANFOLD_TRY_CUDA(cuMemPoolSetAttribute, pool_.get(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
  return FANFOLD_CUDA(cuMemPoolSetAttribute, pool_.get(),
                      CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &no);
}

absl::Status CardMemory::Charge(int64_t bytes) {
  int64_t used = used_;
  while (bytes <= limit_ - used) {
    if (used_.compare_exchange_weak(used, used + bytes)) return absl::OkStatus();
  }
  return base::OutOfMemory("needs ", base::FormatBytes(bytes), " of GPU memory, with ",
                           base::FormatBytes(used), " in use and a limit of ",
                           base::FormatBytes(limit_), "; --device-memory-limit raises it");
}

absl::StatusOr<Buffer> CardMemory::AllocateOn(CUstream stream, int64_t bytes) {
  const int64_t charge = RoundUp(bytes, kAlignment);
  FANFOLD_RETURN_IF_ERROR(Charge(charge));
  CUdeviceptr address = 0;
  if (absl::Status status =
          FANFOLD_CUDA(cuMemAllocFromPoolAsync, &address, bytes, pool_.get(), stream);
      !status.ok()) {
    used_ -= charge;
    if (!absl::IsResourceExhausted(status)) return status;
    return base::OutOfMemory("the GPU refused ", base::FormatBytes(bytes),
                             "; --device-memory-limit is more than it can give");
  }
  const auto free = [self = shared_from_this(), charge](std::byte* device) {
    Context& context = *self->context_;
    if (context.Enter().ok())
      context
          .FailDeviceOnError(
              FANFOLD_CUDA(cuMemFreeAsync, AddressOf(device), self->allocations_.get()))
          .IgnoreError();
    self->used_ -= charge;
  };
  return Buffer(reinterpret_cast<std::byte*>(address), Release{free});
}

absl::StatusOr<Buffer> CardMemory::Allocate(int64_t bytes) {
  FANFOLD_RETURN_IF_ERROR(context_->Enter());
  absl::StatusOr<Buffer> buffer = AllocateOn(allocations_.get(), bytes);
  // Once the allocation has completed, any stream may use the buffer.
  FANFOLD_RETURN_IF_ERROR(
      context_->FailDeviceOnError(FANFOLD_CUDA(cuStreamSynchronize, allocations_.get())));
  return buffer;
}

absl::Status CardMemory::Upload(std::span<const std::byte> host, std::byte* device) {
  FANFOLD_RETURN_IF_ERROR(context_->Enter());
  const Transfer transfer{const_cast<std::byte*>(host.data()), AddressOf(device), std::ssize(host)};
  absl::MutexLock lock(&mutex_);
  absl::Status status = copies_.Upload({&transfer, 1});
  FANFOLD_RETURN_IF_ERROR(copies_.Finish());
  return status;
}

absl::Status CardMemory::Download(const std::byte* device, std::span<std::byte> host) {
  FANFOLD_RETURN_IF_ERROR(context_->Enter());
  const Transfer transfer{host.data(), AddressOf(device), std::ssize(host)};
  absl::MutexLock lock(&mutex_);
  absl::Status status = copies_.Download({&transfer, 1}, [](const Transfer&) { return true; });
  FANFOLD_RETURN_IF_ERROR(copies_.Finish());
  return status;
}

absl::StatusOr<double> CardMemory::TimeCopy(const std::byte* from, std::byte* to, int64_t bytes) {
  FANFOLD_RETURN_IF_ERROR(context_->Enter());
  absl::MutexLock lock(&mutex_);
  absl::Status status = copies_.Mark(Stream::kUploaded);
  status.Update(
      FANFOLD_CUDA(cuMemcpyDtoDAsync, AddressOf(to), AddressOf(from), bytes, copies_.get()));
  status.Update(copies_.Mark(Stream::kComputed));
  FANFOLD_RETURN_IF_ERROR(copies_.Finish());
  FANFOLD_RETURN_IF_ERROR(status);
  return copies_.SecondsBefore(Stream::kComputed);
}

DeviceMemory::Usage CardMemory::usage() const {
  cuuint64_t reserved = 0;
  if (context_->Enter().ok()) {
    context_
        ->FailDeviceOnError(FANFOLD_CUDA(cuMemPoolGetAttribute, pool_.get(),
                                         CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved))
        .IgnoreError();
  }
  const int64_t used = used_;
  return {used,        std::max<int64_t>(0, static_cast<int64_t>(reserved) - used),
          limit_,      seconds_[0],
          seconds_[1], seconds_[2]};
}

absl::Status CardMemory::CountTime(const Stream& stream) {
  for (const Stream::Timestamp timestamp :
       {Stream::kUploaded, Stream::kComputed, Stream::kDownloaded}) {
    FANFOLD_ASSIGN_OR_RETURN(const double seconds, stream.SecondsBefore(timestamp));
    seconds_[timestamp - 1] += seconds;
  }
  return absl::OkStatus();
}

}  // namespace fanfold::kernels::cuda
