// Where one rank's bytes for one round come from. Each transport has a subclass.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_SLICE_SOURCE_H_
#define FANFOLD_SERVER_ROUNDS_CORE_SLICE_SOURCE_H_

#include <functional>
#include <limits>

#include "absl/status/statusor.h"
#include "server/rounds/core/slice.h"

namespace fanfold::server {

// A job calls a source with the job's lock held, and takes each tensor's slices in order. Bytes may
// arrive on other threads meanwhile. A job that no longer wants the bytes drops the source.
//
// The defaults suit a source whose bytes have all arrived before it is opened.
class SliceSource {
 public:
  // Gives the memory for a whole stripe. A source asks before the stripe's bytes arrive, so it can
  // read them straight into place.
  using Destination = std::function<absl::StatusOr<Bytes>(const Slice& stripe)>;

  // The source may call these on any thread, with no lock held, but not from inside a job's call.
  struct Receiver {
    Destination destination;

    // Tells the job that bytes have arrived, or that the source has been cut off.
    std::function<void()> on_progress;

    // How far past what has been taken a source may ask for destinations, if its bytes can come
    // out of order.
    int64_t max_lead_bytes = std::numeric_limits<int64_t>::max();
  };

  virtual ~SliceSource() = default;

  // Says that the job wants the bytes. Called at most once, before the first Take.
  virtual void Open(const Receiver& /*receiver*/) {}

  // How many bytes at the start of `next`, the next slice to take, have arrived.
  virtual int64_t ArrivedBytes(const Slice& next) const { return next.length; }

  // Requires that all of the slice has arrived. The bytes stay as they are until Release.
  virtual Bytes Take(const Slice& slice) = 0;

  // The job has finished with the oldest slice that it took, so the worker may send more.
  virtual void Release(const Slice& /*slice*/) {}

  // Whether Take gives the worker's own memory, which the worker may change after Release.
  virtual bool IsBorrowed(size_t /*item*/) const { return false; }

  // This server's bytes of a tensor, if they lie together in the server's memory already; or else
  // null. A job can keep them without opening the source.
  virtual kernels::Buffer WholeTensor(size_t /*item*/) const { return nullptr; }

  // The bytes that the worker has to send before it may leave the job.
  virtual int64_t owed_bytes() const { return 0; }

  // The most memory that the source holds in destinations, if slices are released as they come.
  virtual int64_t peak_bytes() const { return 0; }

  // Whether `next` has not arrived, and never will.
  virtual bool IsCutOff(const Slice& /*next*/) const { return false; }
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_SLICE_SOURCE_H_
