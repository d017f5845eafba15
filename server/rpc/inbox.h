// The requests of one caller, from their arrival until they finish.

#ifndef FANFOLD_SERVER_RPC_INBOX_H_
#define FANFOLD_SERVER_RPC_INBOX_H_

#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/request.h"

namespace fanfold::server {

// Forget and empty are for any thread, and the rest for the caller's own. Any of the rest may
// finish requests, and so call Caller::OnFinished.
class Inbox {
 public:
  explicit Inbox(Services& services) : services_(services) {}

  // Fails, for the whole caller, if the call's tag is in use.
  absl::Status Accept(const v1::Call& call, std::shared_ptr<Caller> caller, Clock::time_point now,
                      Clock::time_point deadline);

  void Receive(uint64_t tag, wire::Chunk& chunk);
  void Cancel(uint64_t tag);

  // The caller will send no more.
  void EndUploads();
  void StopAll(const absl::Status& why);

  // Stops the requests that have expired, and returns the next deadline.
  Clock::time_point Expire(Clock::time_point now);

  void Forget(uint64_t tag);
  bool empty() const;
  bool uploading() const { return !unstarted_.empty(); }

 private:
  std::shared_ptr<Request> Find(uint64_t tag) const;
  std::vector<std::shared_ptr<Request>> All() const;
  void Stop(const std::shared_ptr<Request>& request, absl::Status why);
  void StartReady();

  Services& services_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Request>> open_ ABSL_GUARDED_BY(mutex_);

  // In order of arrival: uploads, and requests that share a resident name with one ahead of them.
  // They wait here and not in the store, where a slow upload would hold up other callers.
  std::deque<std::shared_ptr<Request>> unstarted_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RPC_INBOX_H_
