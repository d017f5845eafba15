#include "server/runtime/inbox.h"

#include <algorithm>
#include <set>

#include "base/status.h"

namespace fanfold::server {

absl::Status Inbox::Accept(Request::Origin origin, ArgsDecoder decode) {
  const std::shared_ptr<Request> request = runtime_.MakeRequest(std::move(origin));
  FANFOLD_RETURN_IF_ERROR(Register(request));
  if (!request->Accept(decode)) return absl::OkStatus();
  const bool uploaded = request->upload().missing_bytes() == 0;
  if (uploaded && (unstarted_.empty() || request->claims().empty())) {
    request->Start();
  } else {
    unstarted_.push_back(request);
    if (uploaded) StartReady();
  }
  return absl::OkStatus();
}

absl::Status Inbox::Reject(Request::Origin origin, absl::Status why) {
  const std::shared_ptr<Request> request = runtime_.MakeRequest(std::move(origin));
  FANFOLD_RETURN_IF_ERROR(Register(request));
  request->Stop(std::move(why));
  return absl::OkStatus();
}

absl::Status Inbox::Register(const std::shared_ptr<Request>& request) {
  const uint64_t tag = request->origin().tag;
  absl::MutexLock lock(&mutex_);
  if (open_.try_emplace(tag, request).second) return absl::OkStatus();
  return base::Invalid("tag ", tag, " is still in use");
}

// Starts each request that has its chunks and shares no resident name with one that waits ahead.
void Inbox::StartReady() {
  std::set<Key> blocked;
  std::vector<std::shared_ptr<Request>> ready;
  std::erase_if(unstarted_, [&](const std::shared_ptr<Request>& request) {
    const bool waits = request->upload().missing_bytes() > 0 ||
                       std::ranges::any_of(request->claims(), [&](const auto& claim) {
                         return blocked.contains(claim.first);
                       });
    if (!waits) ready.push_back(request);
    for (const auto& [key, claim] : request->claims()) {
      if (waits) blocked.insert(key);
    }
    return !waits;
  });
  for (const auto& request : ready) request->Start();
}

std::shared_ptr<Request> Inbox::FindUnstarted(uint64_t tag) const {
  const auto found = std::ranges::find_if(
      unstarted_, [&](const auto& request) { return request->origin().tag == tag; });
  return found != unstarted_.end() ? *found : nullptr;
}

void Inbox::Receive(uint64_t tag, base::ReceivedChunk& chunk) {
  const std::shared_ptr<Request> request = FindUnstarted(tag);
  if (request == nullptr) return;
  if (request->upload_is_delegated())
    return Stop(request, base::Invalid("a call with a lane_tag can have no chunks"));
  if (const absl::Status status = request->upload().Receive(chunk); !status.ok())
    return Stop(request, status);
  if (request->upload().missing_bytes() == 0) OnUploaded(request);
}

void Inbox::OnUploaded(const std::shared_ptr<Request>& request) {
  if (std::ranges::find(unstarted_, request) == unstarted_.end()) return;
  request->upload().MarkFilled();
  metrics_.CountStage(Stage::kReceive, Clock::now() - request->origin().arrival);
  StartReady();
}

void Inbox::Stop(const std::shared_ptr<Request>& request, absl::Status why) {
  const bool was_unstarted = std::erase(unstarted_, request) > 0;
  request->Stop(std::move(why));
  if (was_unstarted) StartReady();
}

void Inbox::Cancel(uint64_t tag) {
  if (const auto request = Find(tag))
    Stop(request, absl::CancelledError("the request was cancelled"));
}

void Inbox::EndUploads() {
  for (const auto& request : std::deque(unstarted_)) {
    const size_t missing = request->upload().missing_bytes();
    if (missing > 0)
      Stop(request, base::Invalid("the stream ended with ", missing,
                                  " bytes of the request's chunks still missing"));
  }
}

void Inbox::StopAll(const absl::Status& why) {
  unstarted_.clear();
  for (const auto& request : All()) request->Stop(why);
}

Clock::time_point Inbox::Expire(Clock::time_point now) {
  auto next = Clock::time_point::max();
  for (const auto& request : All()) {
    if (request->origin().deadline <= now) {
      Stop(request, DeadlineExceeded());
    } else {
      next = std::min(next, request->origin().deadline);
    }
  }
  return next;
}

std::shared_ptr<Request> Inbox::Find(uint64_t tag) const {
  absl::MutexLock lock(&mutex_);
  const auto found = open_.find(tag);
  return found == open_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Request>> Inbox::All() const {
  absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<Request>> all;
  all.reserve(open_.size());
  for (const auto& [tag, request] : open_) all.push_back(request);
  return all;
}

void Inbox::Forget(uint64_t tag) {
  absl::MutexLock lock(&mutex_);
  open_.erase(tag);
}

bool Inbox::empty() const {
  absl::MutexLock lock(&mutex_);
  return open_.empty();
}

}  // namespace fanfold::server
