#include "server/transport/shm_pipe.h"

#include "base/stripes.h"
#include "kernels/core/plan.h"

namespace fanfold::server {

bool ShmPipe::Fill() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (filled_ - returned_ >= slots_) return false;
  ++filled_;
  const std::function<void()> listener = listener_;
  lock.Release();
  listener();
  return true;
}

void ShmPipe::Close() {
  absl::ReleasableMutexLock lock(&mutex_);
  signal_ = nullptr;
  const std::function<void()> listener = listener_;
  lock.Release();
  listener();
}

void ShmPipe::Listen(std::function<void()> listener) {
  absl::MutexLock lock(&mutex_);
  listener_ = std::move(listener);
}

int64_t ShmPipe::Claim(int64_t slots) {
  absl::MutexLock lock(&mutex_);
  const int64_t first = claimed_;
  claimed_ = kernels::AddBytes(claimed_, slots);
  return first;
}

bool ShmPipe::HasFilledSlot(int64_t first_claimed) const {
  absl::MutexLock lock(&mutex_);
  return taken_ < filled_ && returned_ >= first_claimed;
}

bool ShmPipe::IsExhausted() const {
  absl::MutexLock lock(&mutex_);
  return signal_ == nullptr && taken_ >= filled_;
}

std::byte* ShmPipe::TakeSlot() {
  absl::MutexLock lock(&mutex_);
  return memory_.get() + taken_++ % slots_ * base::kStripeBytes;
}

void ShmPipe::ReturnSlot() {
  absl::MutexLock lock(&mutex_);
  ++returned_;
  if (signal_ != nullptr) signal_();
}

}  // namespace fanfold::server
