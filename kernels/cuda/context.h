// The card's context, and the checking of calls to the driver.

#ifndef FANFOLD_KERNELS_CUDA_CONTEXT_H_
#define FANFOLD_KERNELS_CUDA_CONTEXT_H_

#include <cuda.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/status.h"

// Calls a function of the driver or of cuBLAS, and gives an absl::Status that names it.
#define FANFOLD_CUDA(function, ...) \
  ::fanfold::kernels::cuda::CallStatus(function(__VA_ARGS__), #function)
#define FANFOLD_TRY_CUDA(function, ...) \
  FANFOLD_RETURN_IF_ERROR(::fanfold::kernels::cuda::CallStatus(function(__VA_ARGS__), #function))

namespace fanfold::kernels::cuda {

// Converts a call's result to a status: RESOURCE_EXHAUSTED if memory ran out, and INTERNAL for any
// other error.
absl::Status CallStatus(CUresult result, const char* function);

// Thread-safe. Every object that owns something on the card shares the context, and so may outlive
// the device.
class Context {
 public:
  // Opens the context, and enters it on the calling thread.
  static absl::StatusOr<std::shared_ptr<Context>> Open();
  ~Context();

  // Makes the context current. Call it before a thread uses the driver. It fails once the card is
  // lost.
  absl::Status Enter();

  // Marks the card as lost if `status` is an error, and then returns Health(). Use it for calls
  // whose failure leaves the card's state unknown, such as waits and releases. A sticky error fails
  // every later call, so it always reaches one of these.
  absl::Status FailDeviceOnError(const absl::Status& status);

  absl::Status Health() const;
  void OnLost(std::function<void()> on_lost);

  CUdevice device() const { return device_; }
  const std::string& name() const { return name_; }
  const std::string& driver() const { return driver_; }  // Such as "CUDA 13.0".
  int architecture() const { return architecture_; }     // Such as 90.

 private:
  Context() = default;
  absl::Status Start();

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::string name_, driver_;
  int architecture_ = 0;

  mutable absl::Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  std::function<void()> on_lost_ ABSL_GUARDED_BY(mutex_);
};

// Owns a handle of the driver, and releases it with `kRelease` unless the card is lost.
template <typename T, auto kRelease>
class Owned {
 public:
  explicit Owned(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_ != T{} && context_->Enter().ok())
      context_->FailDeviceOnError(CallStatus(kRelease(handle_), "a release")).IgnoreError();
  }

  T get() const { return handle_; }
  T* out() { return &handle_; }

 private:
  const std::shared_ptr<Context> context_;
  T handle_{};
};

}  // namespace fanfold::kernels::cuda

#endif  // FANFOLD_KERNELS_CUDA_CONTEXT_H_
