// Which source each chunk of a worker's stream belongs to, and when the worker may send it.
// WorkerMessage in rounds.proto gives the rules.

#ifndef FANFOLD_SERVER_TRANSPORT_CHUNK_READER_H_
#define FANFOLD_SERVER_TRANSPORT_CHUNK_READER_H_

#include <memory>
#include <vector>

#include "base/chunk_receiver.h"
#include "server/rounds/core/slice_source.h"
#include "server/transport/send_queue.h"

namespace fanfold::server {

// Only the thread that reads the stream uses it. It does not keep its sources alive.
class ChunkReader {
 public:
  virtual ~ChunkReader() = default;

  // The source of a contribution's chunked tensors. `tensors` has NoStripes() for those that are
  // not chunked.
  virtual std::shared_ptr<SliceSource> Expect(uint64_t tag, bool is_send,
                                              std::vector<base::TensorStripes> tensors) = 0;

  // The caller passes the status to Job::ReportUpload.
  virtual absl::Status Receive(uint64_t tag, base::ReceivedChunk& chunk) = 0;
};

// For a strict job: uploads come in order, within a credit that starts as `window_bytes` and comes
// back as the job releases slices. Collectives and sends each have their own order and credit. The
// caller tells the worker of the first credits.
std::unique_ptr<ChunkReader> MakeCreditReader(std::shared_ptr<SendQueue> queue,
                                              int64_t window_bytes);

// For an elastic job: an upload comes once the job has opened its source and so accepted it.
std::unique_ptr<ChunkReader> MakeAcceptReader(std::shared_ptr<SendQueue> queue);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_CHUNK_READER_H_
