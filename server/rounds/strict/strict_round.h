// One strict round on one server: the bytes that have arrived, and how far they have been reduced.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_

#include <deque>
#include <optional>
#include <vector>

#include "base/stripes.h"
#include "server/rounds/core/job.h"

namespace fanfold::server {

// Not thread-safe, but Compute may run, for any number of slices, beside the other calls.
class StrictRound {
 public:
  // A run of one stripe, from every rank that gives it.
  struct Slice {
    size_t item = 0;
    int64_t offset = 0, length = 0;  // In the whole tensor.
    std::vector<Bytes> inputs;       // By rank.
    std::vector<Bytes> results;      // For the ranks without destinations.
    bool ends_stripe = false;
  };

  StrictRound(const JoinParams::JobConfig& config, int rank, Contribution first);

  // Requires a rank that has not arrived, and a contribution that agrees with first().
  void Add(int rank, Contribution contribution);
  bool full() const { return arrived_ == std::ssize(parts_); }

  // Requires no more bytes than the rank has left to send.
  absl::Status Receive(int rank, base::ChunkSource& chunk, kernels::BufferPool& pool);

  // The next slice, if the round is full and enough of it has come.
  std::optional<Slice> TakeSlice();
  bool all_taken() const { return item_ == stripes_.size(); }

  // Writes to the destinations, fills in the results, and drops the inputs.
  absl::Status Compute(Slice& slice, JobContext& context) const;

  // The result's names, dtypes and shapes, with the pieces given to Keep.
  void Keep(const Slice& slice);
  const std::shared_ptr<RoundOutput>& output() const { return output_; }
  RoundOutput::Delivery DeliveryTo(int rank) const;

  bool has(int rank) const { return parts_[rank].has_value(); }
  const Contribution& of(int rank) const { return parts_[rank]->contribution; }
  int64_t unsent_bytes(int rank) const { return parts_[rank]->unsent; }

  // Whether the next slice waits for that rank's bytes.
  bool starved_by(int rank) const;

  // Whether it does, and they can no longer come.
  bool lost_ring(int rank) const;

  int first_rank() const { return first_rank_; }
  const Contribution& first() const { return of(first_rank_); }
  Clock::time_point opened() const { return opened_; }

  // Of each rank's tensors, on this server.
  int64_t share_bytes() const { return share_bytes_; }

 private:
  struct Part {
    Contribution contribution;
    int64_t unsent = 0;
    int64_t untaken = 0;                  // Received, and in no slice yet.
    std::deque<kernels::Buffer> stripes;  // Those with bytes untaken or still to come.

    // Where the next chunk goes.
    size_t item = 0;
    int64_t stripe = 0, filled = 0;
  };

  void SkipFinishedItems();
  int64_t step_bytes() const;
  int64_t rest_of_stripe() const { return stripes_[item_].length(stripe_) - taken_; }
  Bytes TakeInput(Part& part, int64_t length);
  absl::Status Reduce(Slice& slice, JobContext& context) const;

  // Passes the rank's input on as that row of the result.
  absl::Status Forward(int rank, int64_t row, Slice& slice, kernels::BufferPool& pool) const;

  // Copies bytes of the slice's result, from `offset` past its start, to every destination.
  void Distribute(const Slice& slice, int64_t offset, const Bytes& bytes) const;

  const int first_rank_;
  const Clock::time_point opened_ = Clock::now();
  std::vector<base::TensorStripes> stripes_;  // By item.
  int64_t share_bytes_ = 0;
  bool small_ = false;                      // Its result goes in one message.
  std::vector<std::optional<Part>> parts_;  // By rank.
  int arrived_ = 0;
  bool any_with_destination_ = false, any_without_destination_ = false;
  const std::shared_ptr<RoundOutput> output_ = std::make_shared<RoundOutput>();

  // Where the next slice starts.
  size_t item_ = 0;
  int64_t stripe_ = 0, taken_ = 0;
};

// By item.
std::vector<base::TensorStripes> StripesOf(const Contribution& contribution,
                                           const JoinParams::JobConfig& config);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
