// A worker's tensors on its lanes.

#ifndef FANFOLD_SERVER_TRANSPORT_LANE_TRANSPORT_H_
#define FANFOLD_SERVER_TRANSPORT_LANE_TRANSPORT_H_

#include <memory>
#include <vector>

#include "server/rounds/core/job.h"
#include "server/transport/lanes/stream_lanes.h"
#include "server/transport/send_queue.h"

namespace fanfold::server {

// Makes the sources and sinks of one member of a job. Only the thread that reads its stream uses
// it.
//
// TCP does the flow control. A strict job's lanes are read only a window ahead of the slices that
// it has released, and its sinks have room while less than a window is unwritten.
class LaneTransport {
 public:
  LaneTransport(std::shared_ptr<StreamLanes> lanes, std::shared_ptr<SendQueue> queue,
                const std::shared_ptr<Job>& job, Job::MemberId member);

  // As ChunkReader::Expect. Requires a tag that has passed LaneGroup::CheckTag.
  std::shared_ptr<SliceSource> Expect(uint64_t tag, uint64_t lane_tag,
                                      std::vector<base::TensorStripes> tensors);

  // A sink that puts a large result on the lanes, and leaves any other to `on_stream`.
  std::shared_ptr<SliceSink> MakeSink(uint64_t tag, std::shared_ptr<SliceSink> on_stream) const;

 private:
  class Sink;
  struct Shared;

  const std::shared_ptr<Shared> shared_;  // Sources and sinks may outlive the transport.
  const bool elastic_;
  uint64_t announced_bytes_ = 0;  // In all of the worker's uploads.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_LANE_TRANSPORT_H_
