// One strict round on one server: who has arrived, and how far its slices have got.

#ifndef FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
#define FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_

#include <map>
#include <optional>
#include <vector>

#include "server/rounds/core/job_config.h"
#include "server/rounds/strict/roster.h"

namespace fanfold::server {

// The job takes a batch of slices, routes each, and delivers the batch before it takes the next.
// Route may run on any threads without the job's lock. Every other method needs that lock.
//
// A rank's bytes come and go in the order of its parts. So a part moves only while it is the first
// unfinished one of all its givers and receivers. The lowest unfinished part always is.
class StrictRound {
 public:
  using Batch = std::vector<SliceRouter>;

  // `ranks` is as for Roster. `key` names the round in reports and errors.
  StrictRound(const Collective& collective, std::vector<int> ranks, uint64_t key,
              const JobConfig& config, JobContext& context);

  // As Roster::Add. It also opens the contribution's source.
  absl::Status Add(Contribution contribution, std::function<void()> on_progress);
  Roster& roster() { return roster_; }
  const Roster& roster() const { return roster_; }

  // The slices that have come from all their givers, as far as the sinks have room for their
  // results and up to about `max_bytes` of input. Requires a full roster with no probe.
  Batch TakeBatch(int64_t max_bytes);
  absl::Status Route(SliceRouter& router) const;

  // Commits the batch's results to the sinks.
  void Deliver(const Batch& batch);

  // Closes the sinks and returns true, if they have all of their results. Requires that TakeBatch
  // has been called, and that every batch has been delivered.
  bool Finish();

  // Whether the round has started, and waits for the rank to send or to read.
  bool WaitsFor(int rank) const;

  // Whether bytes that the round has reached will never come from the rank, or never get to it.
  bool IsCutOff(int rank) const;

  bool all_taken() const { return started() && unfinished_parts_ == 0; }
  bool started() const { return !progress_.empty(); }
  RoundKind kind() const { return collective_.kind(); }
  uint64_t key() const { return key_; }
  Clock::time_point opened() const { return opened_; }

  bool routing = false;  // Whether the job's executor has a batch of this round.

 private:
  struct Part : PartEnds {
    SliceCursor cursor;
  };

  struct RankProgress {
    // The unfinished parts that have bytes on this server. The next one is at the back.
    std::vector<Part*> to_give, to_receive;

    int64_t uncommitted_bytes = 0;  // Of the result.
    int64_t promised_bytes = 0;     // Those of the result that the current batch makes.

    // The last piece of the result, and its item. It waits for the round's end, since a worker
    // takes a whole result to mean that its tensors are its own again.
    std::optional<std::pair<size_t, Bytes>> last_piece;
  };

  void Start();
  void OpenSinks();
  RankProgress& ProgressOf(const PartEnds::End& end);
  void DrainSinks();

  // How much of the part's next slice the giver has sent, in whole steps unless it is all.
  int64_t ReadyBytes(const Part& part, const PartEnds::End& giver) const;
  const PartEnds::End& GiverIn(const Part& part, int rank) const;

  // Adds the part's next slice to the batch if it can move, and returns its bytes of input.
  int64_t TakeSlice(Part& part, Batch& batch);

  const Collective& collective_;
  const JobConfig& config_;
  JobContext& context_;
  const uint64_t key_;
  const Clock::time_point opened_;
  Roster roster_;

  // These are set when the round starts.
  std::map<int, Part> parts_;           // By number.
  std::vector<RankProgress> progress_;  // In the order of the roster's ranks.
  size_t unfinished_parts_ = 0;
  bool sinks_open_ = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_STRICT_STRICT_ROUND_H_
