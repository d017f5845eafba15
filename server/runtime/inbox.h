// The requests of one caller, from their arrival until they finish.

#ifndef FANFOLD_SERVER_RUNTIME_INBOX_H_
#define FANFOLD_SERVER_RUNTIME_INBOX_H_

#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/runtime.h"

namespace fanfold::server {

// Any thread may call Forget and empty. The other methods are for the caller's own thread, and may
// finish requests, which calls Caller::OnFinished.
class Inbox {
 public:
  Inbox(Runtime& runtime, Metrics& metrics) : runtime_(runtime), metrics_(metrics) {}

  // Admits a request, and starts it once its upload is complete and its turn has come. It fails
  // only if the tag is in use, which must end the caller; any other failure is the request's
  // status.
  absl::Status Accept(Request::Origin origin, ArgsDecoder decode);

  // As Accept, for a call that is too malformed to admit. The request finishes with `why`.
  absl::Status Reject(Request::Origin origin, absl::Status why);

  // These two ignore an unknown tag, since its request may just have finished.
  void Receive(uint64_t tag, base::ReceivedChunk& chunk);
  void Cancel(uint64_t tag);

  // The request with that tag, if it waits for an upload, its own or an earlier one; or else null.
  std::shared_ptr<Request> FindUnstarted(uint64_t tag) const;

  // A delegated upload is complete. It ignores a request that is null or has stopped.
  void OnUploaded(const std::shared_ptr<Request>& request);

  // Fails the requests that still lack chunks. For when the client will send no more.
  void EndUploads();
  void StopAll(const absl::Status& why);

  // Stops the requests that have expired, and returns the next deadline.
  Clock::time_point Expire(Clock::time_point now);

  // Frees the tag of a finished request. Caller::OnFinished must call it.
  void Forget(uint64_t tag);

  bool empty() const;
  bool uploading() const { return !unstarted_.empty(); }

 private:
  absl::Status Register(const std::shared_ptr<Request>& request);
  std::shared_ptr<Request> Find(uint64_t tag) const;
  std::vector<std::shared_ptr<Request>> All() const;
  void Stop(const std::shared_ptr<Request>& request, absl::Status why);
  void StartReady();

  Runtime& runtime_;
  Metrics& metrics_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Request>> open_ ABSL_GUARDED_BY(mutex_);

  // In order of arrival: uploads, and requests that share a resident name with one ahead of them.
  // They wait here and not in the store, where a slow upload would hold up other callers.
  std::deque<std::shared_ptr<Request>> unstarted_;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_RUNTIME_INBOX_H_
