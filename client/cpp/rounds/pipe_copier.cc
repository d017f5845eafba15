#include "client/cpp/rounds/pipe_copier.h"

#include <utility>

namespace fanfold::internal {

PipeCopier::PipeCopier(std::shared_ptr<RegionSocket> socket, int slots, size_t max_pipes,
                       OnCopied on_copied)
    : socket_(std::move(socket)),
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
    tokens.push_back(pipes_[i]->pipe.token());
  return tokens;
}

bool PipeCopier::Attach() {
  if (const std::lock_guard lock(mutex_); stopped_) return false;
  std::unique_ptr<MappedPipe> pipe;
  try {
    pipe = std::make_unique<MappedPipe>(*socket_, slots_, /*for_results=*/attached_ == 1);
  } catch (const Error&) {
    // The pipe only saves time, so the rounds take another route.
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (stopped_) return false;
  // The thread starts by taking the lock, so it finds the pipe in place.
  if (attached_ == 0) thread_ = std::thread(&PipeCopier::Run, this);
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
  for (const std::unique_ptr<MappedPipe>& mapped : pipes_) {
    if (mapped) mapped->pipe.Stop();
  }
  changed_.notify_one();
  thread_.join();
}

void PipeCopier::Close() {
  Stop();
  pipes_ = {};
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
               pipes_[0]->pipe.Carry(sources, destinations, in_place ? nullptr : &pipes_[1]->pipe));
  }
}

}  // namespace fanfold::internal
