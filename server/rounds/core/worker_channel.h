// What a job says to a worker, apart from results, which go to a SliceSink.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_WORKER_CHANNEL_H_
#define FANFOLD_SERVER_ROUNDS_CORE_WORKER_CHANNEL_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace fanfold::server {

// Thread-safe. Every call but Flush only queues a message, so a job never waits for I/O.
class WorkerChannel {
 public:
  virtual ~WorkerChannel() = default;

  virtual void Welcome(int rank, uint64_t epoch) = 0;

  // Fails one contribution.
  virtual void Refuse(uint64_t tag, absl::Status why) = 0;
  virtual void Warn(std::string warning) = 0;

  // Ends the worker's stream, after the messages that are queued.
  virtual void End(absl::Status status) = 0;

  // Starts sending what has been queued, by these calls or by the worker's sources and sinks. The
  // caller holds no job's lock.
  virtual void Flush() = 0;

  // The bytes of results that are queued for the worker.
  virtual int64_t unread_bytes() const = 0;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_WORKER_CHANNEL_H_
