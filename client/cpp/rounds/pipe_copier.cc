#include "client/cpp/rounds/pipe_copier.h"

#include <utility>

#include "base/stripes.h"

namespace fanfold::internal {

PipeCopier::PipeCopier(std::string socket_path, std::chrono::milliseconds timeout, int slots,
                       size_t max_pipes, OnCopied on_copied)
    : socket_path_(std::move(socket_path)),
      timeout_(timeout),
      slots_(slots),
      on_copied_(std::move(on_copied)),
      max_pipes_(max_pipes) {}

std::vector<std::string> PipeCopier::Open(size_t pipes) {
  const std::lock_guard open_lock(open_mutex_);
  while (attached_ < pipes && pipes <= max_pipes_) {
    if (!Attach()) max_pipes_ = attached_;
  }
  const std::lock_guard lock(mutex_);
  std::vector<std::string> tokens;
  for (size_t i = 0; !stopped_ && pipes <= attached_ && i < pipes; ++i)
    tokens.push_back(pipes_[i]->token());
  return tokens;
}

bool PipeCopier::Attach() {
  if (const std::lock_guard lock(mutex_); stopped_) return false;
  std::unique_ptr<Region> region;
  std::unique_ptr<ShmPipe> pipe;
  try {
    region = std::make_unique<Region>(Region::Kind::kShared, slots_ * base::kStripeBytes);
    pipe = std::make_unique<ShmPipe>(RegionSocket(socket_path_, timeout_), region->memfd(),
                                     region->bytes());
    region->UseHugePages();
    if (attached_ == 1) pipe->OfferSlots();
  } catch (const Error&) {
    // The pipe only saves time, so the rounds take another route.
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (stopped_) return false;
  // The thread starts by taking the lock, so it finds the pipe in place.
  if (attached_ == 0) thread_ = std::thread(&PipeCopier::Run, this);
  regions_[attached_] = std::move(region);
  pipes_[attached_++] = std::move(pipe);
  return true;
}

void PipeCopier::Add(RoundId id, Copies copies) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({id, std::move(copies)});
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
  for (const std::unique_ptr<ShmPipe>& pipe : pipes_) {
    if (pipe) pipe->Stop();
  }
  changed_.notify_one();
  thread_.join();
}

void PipeCopier::Close() {
  Stop();
  pipes_ = {};
  regions_ = {};
}

void PipeCopier::Run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopped_ || !queue_.empty(); });
    if (stopped_) return;
    const QueuedRound round = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    const auto& [sources, destinations, in_place] = round.copies;
    on_copied_(round.id,
               pipes_[0]->Carry(sources, destinations, in_place ? nullptr : pipes_[1].get()));
  }
}

}  // namespace fanfold::internal
