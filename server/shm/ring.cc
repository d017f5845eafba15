#include "server/shm/ring.h"

#include "base/stripes.h"

namespace fanfold::server {

bool Ring::Fill() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (filled_ - returned_ >= slots_) return false;
  ++filled_;
  const std::function<void()> listener = listener_;
  lock.Release();
  listener();
  return true;
}

void Ring::Close() {
  absl::ReleasableMutexLock lock(&mutex_);
  signal_ = nullptr;
  const std::function<void()> listener = listener_;
  lock.Release();
  listener();
}

void Ring::Listen(std::function<void()> listener) {
  absl::MutexLock lock(&mutex_);
  listener_ = std::move(listener);
}

bool Ring::ready() const {
  absl::MutexLock lock(&mutex_);
  return taken_ < filled_;
}

bool Ring::exhausted() const {
  absl::MutexLock lock(&mutex_);
  return signal_ == nullptr && taken_ >= filled_;
}

kernels::Buffer Ring::Take() {
  absl::MutexLock lock(&mutex_);
  return {memory_, memory_.get() + taken_++ % slots_ * base::kStripeBytes};
}

void Ring::Return() {
  absl::MutexLock lock(&mutex_);
  ++returned_;
  if (signal_ != nullptr) signal_();
}

}  // namespace fanfold::server
