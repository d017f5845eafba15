#include "server/rpc/poller.h"

namespace fanfold::server {
namespace {

constexpr std::chrono::milliseconds kLongestTick{100};
constexpr std::chrono::milliseconds kShortestTick{1};

// Gathering more would save little, and leave clients idle while their replies are held.
constexpr int kMostGathered = 24;

// Polling for more requests costs a lone call a fifth of its time. So after a poll that finds none,
// this many lone calls skip it.
constexpr int kLoneCalls = 16;

}  // namespace

Poller::~Poller() {
  queue_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
  }
}

void Poller::Start(std::span<const AwaitRpc> methods) {
  for (const AwaitRpc& method : methods) Await(method);
  thread_ = std::thread([this] { Poll(); });
}

void Poller::Await(const AwaitRpc& method) {
  const std::shared_ptr<Session> session = method(*queue_);
  sessions_[session.get()] = {session, &method};
}

void Poller::Poll() {
  while (!sessions_.empty()) {
    const Clock::time_point now = Clock::now();
    if (now >= next_tick_) Tick(now);
    const std::optional<Completion> first = WaitUntilTick(now);
    if (!first) continue;
    {
      const Scheduler::DispatchScope dispatch(scheduler_);
      Handle(*first);
      if (gathered_ > 0) Gather();
    }
    SendReplies();
  }
}

std::optional<Poller::Completion> Poller::WaitUntilTick(Clock::time_point now) {
  std::optional<Completion> completion;
  const auto poll = [&] {
    completion = NextIfReady();
    return completion.has_value();
  };
  // Spin only while the device is idle, since running kernels need the core.
  if (scheduler_.idle() && spinner_.Spin(poll)) return completion;
  const std::chrono::nanoseconds wait = next_tick_ - now;
  return Next(
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(wait.count(), GPR_TIMESPAN)));
}

std::optional<Poller::Completion> Poller::Next(gpr_timespec deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue_->AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT)
    return std::nullopt;
  return Completion{*static_cast<Session::Event*>(tag), ok};
}

// Handles the events that are ready, until enough requests for a batch have been read.
void Poller::Gather() {
  if (gathered_ == 1 && --lone_calls_ > 0) return;
  const int most = std::min(kMostGathered, scheduler_.limits().max_batch_size);
  while (gathered_ < most) {
    corked_.back()->ReadOn();
    const std::optional<Completion> completion = NextIfReady();
    if (!completion) break;
    Handle(*completion);
  }
  lone_calls_ = gathered_ == 1 ? kLoneCalls : 0;
}

void Poller::Handle(Completion completion) {
  const auto [session, kind] = completion.event;
  const bool ok = completion.ok;
  if (kind == Session::Event::Kind::kRead) {
    corked_.push_back(session->shared_from_this());
    // A message with no requests, such as a chunk, took long to read, so it ends the gathering.
    const int calls = session->TakeMessage(ok);
    gathered_ += calls > 0 ? calls : kMostGathered;
    next_tick_ =
        std::min(next_tick_, std::max(session->next_deadline(), last_tick_ + kShortestTick));
    return;
  }
  if (kind == Session::Event::Kind::kArrived && ok) {
    ++rpcs_;
    Await(*sessions_.at(session).method);
  }
  if (kind == Session::Event::Kind::kClosed) --rpcs_;
  session->Handle(kind, ok);
  if (session->ended()) sessions_.erase(session);
}

void Poller::SendReplies() {
  for (const std::shared_ptr<Session>& session : corked_) {
    session->Uncork();
    if (session->ended()) sessions_.erase(session.get());
  }
  corked_.clear();
  gathered_ = 0;
}

void Poller::Tick(Clock::time_point now) {
  const Scheduler::DispatchScope dispatch(scheduler_);
  Clock::time_point next = now + (draining_ ? kShortestTick : kLongestTick);
  absl::erase_if(sessions_, [&](const auto& entry) {
    entry.first->Tick(now);
    next = std::min(next, entry.first->next_deadline());
    return entry.first->ended();
  });
  last_tick_ = now;
  next_tick_ = std::max(next, now + kShortestTick);
}

}  // namespace fanfold::server
