#include "kernels/cuda/context.h"

#include <algorithm>
#include <array>

namespace fanfold::kernels::cuda {
namespace {

// Any driver of the toolkit's major version will do, but cuEventElapsedTime_v2 is new in 12.8.
constexpr int kOldestDriver =
    std::max(CUDA_VERSION / 1000 * 1000, CUDA_VERSION >= 12080 ? 12080 : 0);

std::string VersionName(int version) {
  return base::Cat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

}  // namespace

absl::Status CallStatus(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  if (cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown";
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          base::Cat(function, " failed with CUDA error ", static_cast<int>(result), ": ", text)};
}

absl::StatusOr<std::shared_ptr<Context>> Context::Open() {
  std::shared_ptr<Context> context(new Context);
  FANFOLD_RETURN_IF_ERROR(context->Start());
  return context;
}

absl::Status Context::Start() {
  // This comes before any other call, since an old driver lacks some of the functions.
  int version = 0;
  FANFOLD_TRY_CUDA(cuDriverGetVersion, &version);
  driver_ = VersionName(version);
  if (version < kOldestDriver) {
    return absl::FailedPreconditionError(base::Cat("NVIDIA's driver is for ", driver_,
                                                   ", and this build needs a driver for ",
                                                   VersionName(kOldestDriver), " or later"));
  }
  FANFOLD_TRY_CUDA(cuInit, 0);
  FANFOLD_TRY_CUDA(cuDeviceGet, &device_, 0);
  std::array<char, 256> name{};
  FANFOLD_TRY_CUDA(cuDeviceGetName, name.data(), name.size() - 1, device_);
  name_ = name.data();
  int major = 0, minor = 0, has_pools = 0;
  FANFOLD_TRY_CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                   device_);
  FANFOLD_TRY_CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                   device_);
  FANFOLD_TRY_CUDA(cuDeviceGetAttribute, &has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
                   device_);
  architecture_ = 10 * major + minor;
  if (architecture_ < 75) {
    return absl::FailedPreconditionError(
        base::Cat(name_, " has compute capability ", major, ".", minor, ", and Fanfold needs 7.5"));
  }
  if (has_pools == 0)
    return absl::FailedPreconditionError(name_ + " has no stream-ordered allocator");
  // Each stream's thread would otherwise spin while it waits.
  FANFOLD_TRY_CUDA(cuDevicePrimaryCtxSetFlags, device_, CU_CTX_SCHED_BLOCKING_SYNC);
  FANFOLD_TRY_CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
  return Enter();
}

Context::~Context() {
  if (context_ != nullptr)
    FailDeviceOnError(FANFOLD_CUDA(cuDevicePrimaryCtxRelease, device_)).IgnoreError();
}

absl::Status Context::Enter() {
  FANFOLD_RETURN_IF_ERROR(Health());
  return FailDeviceOnError(FANFOLD_CUDA(cuCtxSetCurrent, context_));
}

absl::Status Context::FailDeviceOnError(const absl::Status& status) {
  if (status.ok()) return status;
  std::function<void()> on_lost;
  {
    absl::MutexLock lock(&mutex_);
    health_.Update(absl::UnavailableError(base::Cat("the GPU is lost: ", status.message())));
    on_lost.swap(on_lost_);
  }
  if (on_lost) on_lost();
  return Health();
}

absl::Status Context::Health() const {
  absl::ReaderMutexLock lock(&mutex_);
  return health_;
}

void Context::OnLost(std::function<void()> on_lost) {
  absl::MutexLock lock(&mutex_);
  on_lost_ = std::move(on_lost);
}

}  // namespace fanfold::kernels::cuda
