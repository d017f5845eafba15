#include "client/cpp/rounds/pipe_copier.h"

#include <utility>

#include "base/stripes.h"

namespace fanfold::internal {

PipeCopier::PipeCopier(std::string socket_path, std::chrono::milliseconds timeout, int slots,
                       OnCopied on_copied)
    : socket_path_(std::move(socket_path)),
      timeout_(timeout),
      slots_(slots),
      on_copied_(std::move(on_copied)) {}

std::optional<std::string> PipeCopier::Open() {
  const std::lock_guard open_lock(open_mutex_);
  if (!std::exchange(tried_to_open_, true)) Attach();
  const std::lock_guard lock(mutex_);
  if (stopped_ || pipe_ == nullptr) return std::nullopt;
  return pipe_->token();
}

void PipeCopier::Attach() {
  if (const std::lock_guard lock(mutex_); stopped_) return;
  std::unique_ptr<Region> region;
  std::unique_ptr<ShmPipe> pipe;
  try {
    region = std::make_unique<Region>(Region::Kind::kShared, slots_ * base::kStripeBytes);
    pipe = std::make_unique<ShmPipe>(RegionSocket(socket_path_, timeout_), region->memfd(),
                                     region->bytes());
    region->UseHugePages();
  } catch (const Error&) {
    // The pipe only saves time, so the rounds take another route.
    return;
  }
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  // The thread starts by taking the lock, so it finds the pipe in place.
  thread_ = std::thread(&PipeCopier::Run, this);
  region_ = std::move(region);
  pipe_ = std::move(pipe);
}

void PipeCopier::Add(RoundId id, std::vector<ShmPipe::Transfer> transfers) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({id, std::move(transfers)});
  }
  changed_.notify_one();
}

void PipeCopier::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    queue_.clear();
  }
  if (!thread_.joinable()) return;
  pipe_->Stop();
  changed_.notify_one();
  thread_.join();
}

void PipeCopier::Close() {
  Stop();
  pipe_.reset();
  region_.reset();
}

void PipeCopier::Run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopped_ || !queue_.empty(); });
    if (stopped_) return;
    const QueuedRound round = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    on_copied_(round.id, pipe_->Carry(round.transfers));
  }
}

}  // namespace fanfold::internal
