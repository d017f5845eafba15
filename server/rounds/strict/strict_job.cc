// Rounds match by the order of each rank's contributions. The oldest open round is routed as its
// bytes arrive, so its memory is bounded by the sources' and sinks' windows and not by its size.

#include "server/rounds/strict/strict_job.h"

#include <algorithm>
#include <deque>

#include "base/status.h"
#include "server/rounds/strict/strict_round.h"

namespace fanfold::server {
namespace {

// A batch with at most this many bytes of input is routed on the thread that completed it, which
// is quicker than handing it to the executor.
constexpr int64_t kMaxUnpostedBytes = 4 << 20;

// A failure is reported only after the batch in progress, so a batch's input is limited to this.
constexpr int64_t kMaxBatchBytes = 256 << 20;

class StrictJob final : public Job {
 public:
  StrictJob(JobContext& context, const JoinParams& first)
      : Job(context, first), ranks_(config_.world_size) {}

 private:
  using Code = absl::StatusCode;

  struct RankState {
    uint64_t next_round = 0;        // The position of the round that its next contribution joins.
    bool refused_by_drain = false;  // It asked a draining server for a new round.
  };

  absl::Status CheckSupported(const Contribution& contribution) const override {
    if (FindCollective(contribution.kind.number) != nullptr) return absl::OkStatus();
    return base::Invalid(contribution.kind.name, " needs an elastic job; join with min_workers");
  }

  absl::StatusOr<int> ChooseRank(const JoinParams& params) override {
    const int rank = *params.rank;
    if (members_[rank].channel == nullptr) return rank;
    return Failure(Code::kInvalidArgument,
                   base::Cat("a duplicate rank: ", NameWorker(rank), " has already joined"));
  }

  void OnContribution(int rank, uint64_t /*tag*/,
                      absl::StatusOr<Contribution> contribution) override {
    RankState& state = ranks_[rank];
    const uint64_t position = state.next_round;
    const bool opens = position == completed_rounds_ + rounds_.size();
    state.refused_by_drain |= opens && context_.draining;
    if (state.refused_by_drain) return;
    if (!contribution.ok()) return Blame(rank, contribution.status());
    if (opens) {
      rounds_.push_back(std::make_shared<StrictRound>(*FindCollective(contribution->kind.number),
                                                      *contribution, config_, context_));
    }
    StrictRound& round = *rounds_[position - completed_rounds_];
    if (const absl::Status added = round.Add(rank, *std::move(contribution), ResumeCallback());
        !added.ok())
      return Fail(base::Cat("in round ", position, ", ", added.message()));
    ++state.next_round;
    if (const int64_t peak = round.of(rank).source->peak_bytes(); opens && peak > 0) {
      // Each rank's input may take that much, and so may the result.
      const absl::Status room = context_.pool.CheckRoom(peak * (config_.world_size + 1));
      if (!room.ok()) return Stop(OutOfMemory(room));
    }
    if (round.full()) metrics().CountStragglerWait(now() - round.opened(), 0);
  }

  bool IsUploading(int rank) const {
    return std::ranges::any_of(rounds_, [&](const std::shared_ptr<StrictRound>& round) {
      return round->has(rank) && round->of(rank).source->owed_bytes() > 0;
    });
  }

  void OnUploadFailed(int rank, uint64_t /*tag*/, const absl::Status& why) override {
    // A worker cannot know that the drain has refused its round, and goes on sending.
    if (ranks_[rank].refused_by_drain && !IsUploading(rank)) return;
    absl::IsResourceExhausted(why) ? Stop(OutOfMemory(why)) : Blame(rank, why);
  }

  void OnLost(int rank, const std::string& how) override {
    Fail(base::Cat(NameWorker(rank), " ", how));
  }

  void OnTick() override {
    auto due = Clock::time_point::max();
    for (const std::shared_ptr<StrictRound>& round : rounds_) {
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (round->has(rank)) due = std::min(due, round->of(rank).deadline);
      }
    }
    if (due > now()) return context_.timer.WakeBy(due);
    const std::vector<int> missing = MissingRanks(*rounds_.front());
    Fail(base::Cat("round ", completed_rounds_, " (", rounds_.front()->kind().name, ") timed out",
                   missing.empty() ? "" : " waiting for ", NameRanks(missing)));
  }

  // The ranks that have not arrived or, once all have, those that are slow to send or to read.
  std::vector<int> MissingRanks(const StrictRound& round) const {
    std::vector<int> missing;
    const bool running = round.full() && &round == rounds_.front().get();
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (running ? round.WaitsFor(rank) : !round.has(rank)) missing.push_back(rank);
    }
    return missing;
  }

  std::vector<JobReport::Round> OpenRounds() const override {
    std::vector<JobReport::Round> reports;
    for (const std::shared_ptr<StrictRound>& round : rounds_) {
      JobReport::Round report{.key = completed_rounds_ + reports.size(),
                              .kind = round->kind(),
                              .age = now() - round->opened(),
                              .missing = MissingRanks(*round)};
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (!std::ranges::binary_search(report.missing, rank)) report.arrived.push_back(rank);
      }
      reports.push_back(std::move(report));
    }
    return reports;
  }

  absl::Status OutOfMemory(const absl::Status& why) const {
    metrics().CountRefusal(Refusal::kMemory);
    return Failure(why.code(), base::Cat("a round ", why.message()));
  }

  void Fail(const std::string& message) { Stop(Failure(Code::kAborted, message)); }

  // Fails the job for one rank's error. That rank gets the error's own code, and the others
  // ABORTED.
  void Blame(int rank, const absl::Status& why) {
    const std::string message = base::Cat("rank ", rank, ": ", why.message());
    culprit_ = {rank, Failure(why.code(), message)};
    Fail(message);
  }

  // If no round is open, the next one counts as aborted.
  void Stop(const absl::Status& why) override {
    Log(why);
    metrics().CountAbortedRounds(std::max<size_t>(rounds_.size(), 1));
    End(why);
  }

  void End(const absl::Status& why) {
    over_ = true;
    ending_ = why;
    rounds_.clear();
  }

  void Advance() override {
    while (!over_ && !routing_ && RouteNextBatch()) {
    }
    for (int rank = 0; rank < config_.world_size && !rounds_.empty(); ++rank) {
      const StrictRound& round = *rounds_.front();
      if (round.has(rank) && round.IsCutOff(rank)) OnLost(rank, "was lost");
    }
    if (!over_) LetLeave();
    if (!over_ && context_.draining && rounds_.empty())
      End(absl::UnavailableError("the server is stopping"));
    // A batch may be writing to the workers' memory, which they reuse once they hear of the end.
    if (!over_ || routing_) return;
    if (culprit_) Dismiss(culprit_->first, culprit_->second);
    DismissAll(ending_);
  }

  // Ends the job for the first rank that wants to leave and has no open round.
  void LetLeave() {
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (!members_[rank].leaving) continue;
      if (IsUploading(rank))
        return Blame(rank, base::Invalid("it left in the middle of an upload"));
      if (ranks_[rank].next_round > completed_rounds_) continue;
      culprit_ = {rank, absl::OkStatus()};
      metrics().CountAbortedRounds(rounds_.size());
      return End(Failure(Code::kAborted, base::Cat(NameWorker(rank), " has left")));
    }
  }

  // Routes what has arrived of the oldest round. Returns whether it has delivered a batch, after
  // which another may be ready.
  bool RouteNextBatch() {
    if (rounds_.empty() || !rounds_.front()->full()) return false;
    const std::shared_ptr<StrictRound> round = rounds_.front();
    StrictRound::Batch batch = round->TakeBatch(kMaxBatchBytes / config_.world_size);
    if (batch.empty() && !round->all_taken()) return false;
    int64_t bytes = 0;
    for (const SliceRouter& router : batch) bytes += router.slice().length * config_.world_size;
    if (bytes > kMaxUnpostedBytes) {
      RouteOnExecutor(round, std::move(batch));
      return false;
    }
    absl::Status status;
    for (SliceRouter& router : batch) status.Update(round->Route(router));
    Deliver(batch, status);
    return true;
  }

  void RouteOnExecutor(const std::shared_ptr<StrictRound>& round, StrictRound::Batch batch) {
    routing_ = true;
    context_.executor.Post(
        [this, self = shared_from_this(), round, batch = std::move(batch)]() mutable {
          const absl::Status status = context_.executor.ParallelFor(
              batch.size(), [&](size_t i) { return round->Route(batch[i]); });
          const JobLock lock(*this);
          routing_ = false;
          if (!over_) Deliver(batch, status);
        });
  }

  void Deliver(const StrictRound::Batch& batch, const absl::Status& status) {
    if (absl::IsResourceExhausted(status)) return Stop(OutOfMemory(status));
    if (!status.ok()) return Fail(std::string(status.message()));
    StrictRound& round = *rounds_.front();
    round.Deliver(batch);
    for (int rank = 0; rank < config_.world_size; ++rank) FlushLater(rank);
    if (!round.all_taken()) return;
    metrics().CountCompletedRound(now() - round.opened());
    rounds_.pop_front();
    ++completed_rounds_;
  }

  std::vector<RankState> ranks_;
  std::deque<std::shared_ptr<StrictRound>> rounds_;  // The open rounds, oldest first.
  bool routing_ = false;                             // Whether the executor has a batch.
  absl::Status ending_;                              // What the members get once the job is over.

  // The rank that caused the end, and the status that it gets in place of `ending_`.
  std::optional<std::pair<int, absl::Status>> culprit_;
};

}  // namespace

std::shared_ptr<Job> MakeStrictJob(JobContext& context, const JoinParams& first) {
  return std::make_shared<StrictJob>(context, first);
}

}  // namespace fanfold::server
