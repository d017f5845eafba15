// An elastic worker's two ShmPipes, whose slots take the place of chunks. Contribution.ring and
// result_ring in rounds.proto give the protocol.

#ifndef FANFOLD_SERVER_TRANSPORT_ELASTIC_PIPES_H_
#define FANFOLD_SERVER_TRANSPORT_ELASTIC_PIPES_H_

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/rounds/core/job.h"
#include "server/transport/send_queue.h"
#include "server/transport/shm_pipe.h"
#include "server/transport/streamed_source.h"

namespace fanfold::server {

// Thread-safe. The bytes move on the thread that hears the pipes' signals, with no job's lock.
class ElasticPipes : public std::enable_shared_from_this<ElasticPipes> {
 public:
  // `on_failed` ends the worker's stream. Any thread may call it.
  ElasticPipes(std::shared_ptr<SendQueue> queue, const std::shared_ptr<Job>& job,
               Job::MemberId member, Metrics& metrics,
               std::function<void(const absl::Status&)> on_failed)
      : queue_(std::move(queue)),
        job_(job),
        member_(member),
        metrics_(metrics),
        on_failed_(std::move(on_failed)) {}

  // As ChunkReader::Expect. These two fail if the stream has used another pipe for the purpose.
  absl::StatusOr<std::shared_ptr<SliceSource>> Expect(uint64_t tag, std::shared_ptr<ShmPipe> pipe,
                                                      std::vector<base::TensorStripes> tensors);

  // A sink that puts a large result in the pipe, and leaves any other to `on_stream`.
  absl::StatusOr<std::shared_ptr<SliceSink>> MakeSink(uint64_t tag, std::shared_ptr<ShmPipe> pipe,
                                                      std::shared_ptr<SliceSink> on_stream);

  // Frees the results of a stream that has broken.
  void Close();

 private:
  class Sink;

  struct Incoming {
    uint64_t tag;
    std::weak_ptr<StreamedSource> source;  // Its slots are only freed once the job has dropped it.
    int64_t bytes;                         // Those still to come.
  };

  struct Outgoing {
    std::deque<Bytes> pieces;
    int64_t bytes = 0;  // In the pieces.
  };

  absl::Status Bind(std::shared_ptr<ShmPipe> pipe, std::shared_ptr<ShmPipe>& bound,
                    void (ElasticPipes::*on_signal)());
  void Accept(Incoming upload);
  void Send(SendQueue::Result result, Outgoing bytes);

  // These two move all that they can.
  void ReadSlots();
  void FillSlots();
  void FailIfCutOff(bool waiting, const ShmPipe& pipe) const;

  const std::shared_ptr<SendQueue> queue_;
  const std::weak_ptr<Job> job_;
  const Job::MemberId member_;
  Metrics& metrics_;
  const std::function<void(const absl::Status&)> on_failed_;

  // The stream's reader sets each once, before any transfer needs it.
  std::shared_ptr<ShmPipe> in_, out_;

  absl::Mutex in_mutex_, out_mutex_;
  std::deque<Incoming> incoming_ ABSL_GUARDED_BY(in_mutex_);
  std::deque<Outgoing> outgoing_ ABSL_GUARDED_BY(out_mutex_);
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_ELASTIC_PIPES_H_
