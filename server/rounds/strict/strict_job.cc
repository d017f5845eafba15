// Collectives match by the order of each rank's contributions. The oldest open one is routed as its
// bytes arrive, so its memory is bounded by the sources' and sinks' windows and not by its size.
// Each matched send and receive is a round of two ranks, which runs beside it.

#include "server/rounds/strict/strict_job.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "base/status.h"
#include "server/rounds/strict/matcher.h"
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
  using RoundPtr = std::shared_ptr<StrictRound>;

  struct RankState {
    uint64_t next_round = 0;        // The position of the collective that it joins next.
    bool refused_by_drain = false;  // It asked a draining server for a new collective.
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
    if (contribution.ok()) contribution->rank = rank;
    if (contribution.ok() && contribution->point_to_point())
      return OnPointToPoint(*std::move(contribution));
    RankState& state = ranks_[rank];
    const uint64_t position = state.next_round;
    const bool opens = position == completed_rounds_ + collectives_.size();
    state.refused_by_drain |= opens && context_.draining;
    if (state.refused_by_drain) return;
    if (!contribution.ok()) return Blame(rank, contribution.status());
    if (closed_) return EndForLackOf(first_to_leave_);
    if (opens) {
      std::vector<int> everyone(config_.world_size);
      std::iota(everyone.begin(), everyone.end(), 0);
      collectives_.push_back(std::make_shared<StrictRound>(
          *FindCollective(contribution->kind.number), everyone, position, config_, context_));
    }
    if (!contribution->probe) ++state.next_round;
    const RoundPtr round = collectives_[position - completed_rounds_];
    Enter(*round, *std::move(contribution), /*match=*/0, opens);
    if (!over_ && round->roster().full()) metrics().CountStragglerWait(now() - round->opened(), 0);
  }

  void OnPointToPoint(Contribution contribution) {
    has_sends_ |= !closed_;
    if (contribution.peer && HasLeft(*contribution.peer)) return EndForLackOf(*contribution.peer);
    std::optional<Matcher::Waiting> partner;
    if (contribution.probe) {
      partner = matcher_.TakePartner(contribution);
      if (!partner) {
        if (!context_.draining) matcher_.Add(std::move(contribution), now());
        return;
      }
    }
    const uint64_t match = partner ? ++last_match_ : contribution.match;
    const auto [entry, opens] = matched_.try_emplace(match);
    if (opens) {
      const int rank = contribution.rank, peer = partner ? partner->probe.rank : *contribution.peer;
      entry->second = std::make_shared<StrictRound>(
          Send(), std::vector{std::min(rank, peer), std::max(rank, peer)}, contribution.key,
          config_, context_);
    }
    const RoundPtr round = entry->second;
    if (partner) Enter(*round, std::move(partner->probe), match, opens);
    if (!over_) Enter(*round, std::move(contribution), match, opens);
  }

  void Enter(StrictRound& round, Contribution contribution, uint64_t match, bool opens) {
    const int64_t peak = contribution.source->peak_bytes();
    if (const absl::Status added = round.Add(std::move(contribution), ResumeCallback());
        !added.ok())
      return Fail(base::Cat("in ", Name(round), ", ", added.message()));
    if (opens && peak > 0) {
      // Each rank's input may take that much, and so may the result.
      const absl::Status room =
          context_.pool.CheckRoom(peak * (std::ssize(round.roster().ranks()) + 1));
      if (!room.ok()) return Stop(OutOfMemory(room));
    }
    const auto answered = round.roster().AnswerProbes(match, context_.pool);
    if (!answered.ok()) return Stop(OutOfMemory(answered.status()));
    for (const int rank : *answered) FlushLater(rank);
  }

  static std::string Name(const StrictRound& round) {
    if (round.kind() != kSend) return base::Cat("round ", round.key());
    return base::Cat("the send with tag ", round.key(), " between ",
                     NameRanks(round.roster().ranks()));
  }

  // The collectives, oldest first, and then the matched sends.
  std::vector<RoundPtr> Rounds() const {
    std::vector<RoundPtr> rounds(collectives_.begin(), collectives_.end());
    for (const auto& [match, round] : matched_) rounds.push_back(round);
    return rounds;
  }

  bool IsUploading(int rank) const {
    return std::ranges::any_of(Rounds(), [&](const RoundPtr& round) {
      return round->roster().has(rank) && round->roster().of(rank).source->owed_bytes() > 0;
    });
  }

  void OnUploadFailed(int rank, uint64_t tag, const absl::Status& why) override {
    const auto has_upload = [&](const RoundPtr& round) {
      return round->roster().has(rank) && round->roster().of(rank).tag == tag;
    };
    // A worker cannot know that the drain has refused its round, and goes on sending.
    if (ranks_[rank].refused_by_drain && std::ranges::none_of(Rounds(), has_upload)) return;
    absl::IsResourceExhausted(why) ? Stop(OutOfMemory(why)) : Blame(rank, why);
  }

  void OnLost(int rank, const std::string& how) override {
    Fail(base::Cat(NameWorker(rank), " ", how));
  }

  void OnTick() override {
    auto due = Clock::time_point::max();
    const Contribution* late = nullptr;
    matcher_.ForEach([&](const Matcher::Waiting& waiting) {
      if (waiting.probe.deadline >= due) return;
      due = waiting.probe.deadline;
      if (due <= now()) late = &waiting.probe;
    });
    if (late != nullptr) return Fail(matcher_.DescribeTimeout(*late));
    for (RoundPtr round : Rounds()) {
      due = std::min(due, round->roster().deadline());
      if (due > now()) continue;
      // A collective waits for those before it.
      const bool collective = round->kind() != kSend;
      if (collective) round = collectives_.front();
      const std::vector<int> missing = MissingRanks(*round);
      return Fail(
          base::Cat(Name(*round), collective ? base::Cat(" (", round->kind().name, ")") : "",
                    " timed out", missing.empty() ? "" : " waiting for ", NameRanks(missing)));
    }
    context_.timer.WakeBy(due);
  }

  // The ranks that have not arrived or, once the round runs, those that are slow to send or to
  // read.
  static std::vector<int> MissingRanks(const StrictRound& round) {
    std::vector<int> missing;
    for (const int rank : round.roster().ranks()) {
      if (!round.roster().has(rank) || round.WaitsFor(rank)) missing.push_back(rank);
    }
    return missing;
  }

  std::vector<JobReport::Round> OpenRounds() const override {
    std::vector<JobReport::Round> reports;
    for (const RoundPtr& round : Rounds()) {
      JobReport::Round& report = reports.emplace_back(
          JobReport::Round{round->key(), round->kind(), now() - round->opened()});
      report.missing = MissingRanks(*round);
      std::ranges::set_difference(round->roster().ranks(), report.missing,
                                  std::back_inserter(report.arrived));
    }
    matcher_.ForEach([&](const Matcher::Waiting& waiting) {
      const Contribution& probe = waiting.probe;
      reports.push_back({probe.key, probe.kind, now() - waiting.since, {probe.rank}});
      if (probe.peer) reports.back().missing = {*probe.peer};
    });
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
    metrics().CountAbortedRounds(std::max<size_t>(collectives_.size() + matched_.size(), 1));
    End(why);
  }

  void End(const absl::Status& why) {
    over_ = true;
    ending_ = why;
    collectives_.clear();
    matched_.clear();
    matcher_.Clear();
  }

  void Advance() override {
    // A round that moves may free a pipe that another one waits for.
    for (bool moved = true; moved && !over_;) {
      moved = !collectives_.empty() && Move(collectives_.front());
      for (auto next = matched_.begin(); !over_ && next != matched_.end();)
        moved |= Move((next++)->second);
    }
    if (!over_) LetLeave();
    if (!over_ && context_.draining && collectives_.empty() && matched_.empty() && matcher_.empty())
      End(absl::UnavailableError("the server is stopping"));
    // A batch may be writing to the workers' memory, which they reuse once they hear of the end.
    if (!over_ || routing_ > 0) return;
    if (culprit_) Dismiss(culprit_->first, culprit_->second);
    DismissAll(ending_);
  }

  // The first stage of a pipeline may leave before the last one has joined.
  bool Awaits(int rank) const override { return has_sends_ && !members_[rank].seen; }

  bool HasLeft(int rank) const {
    return closed_ && members_[rank].channel == nullptr && !Awaits(rank);
  }

  void EndForLackOf(int rank) {
    metrics().CountAbortedRounds(collectives_.size() + matched_.size());
    End(Failure(Code::kAborted, members_[rank].seen
                                    ? base::Cat(NameWorker(rank), " has left")
                                    : base::Cat("rank ", rank, " had not joined when ",
                                                NameWorker(first_to_leave_), " left")));
  }

  // Dismisses the ranks that want to leave and have no open round.
  void LetLeave() {
    for (int rank = 0; rank < config_.world_size && !over_; ++rank) {
      if (!members_[rank].leaving) continue;
      if (IsUploading(rank))
        return Blame(rank, base::Invalid("it left in the middle of an upload"));
      bool waits = ranks_[rank].next_round > completed_rounds_;
      for (const auto& [match, round] : matched_) waits |= round->roster().has(rank);
      matcher_.ForEach([&](const Matcher::Waiting& one) { waits |= one.probe.rank == rank; });
      if (waits) continue;
      Dismiss(rank, absl::OkStatus());
      if (!std::exchange(closed_, true)) first_to_leave_ = rank;
      if (!CanGoOn()) EndForLackOf(rank);
    }
  }

  // Whether the ranks that remain have asked to, can still send to each other, and need no other.
  bool CanGoOn() const {
    const auto connected = [](const Member& member) { return member.channel != nullptr; };
    int remaining = 0;
    for (int rank = 0; rank < config_.world_size; ++rank) remaining += HasLeft(rank) ? 0 : 1;
    bool can = collectives_.empty() && remaining > 1 && std::ranges::any_of(members_, connected);
    for (const Member& member : members_) can &= !connected(member) || member.outlasts_others;
    for (const auto& [match, round] : matched_) {
      for (const int rank : round->roster().ranks()) can &= !HasLeft(rank);
    }
    matcher_.ForEach([&](const Matcher::Waiting& waiting) {
      can &= !waiting.probe.peer || !HasLeft(*waiting.probe.peer);
    });
    return can;
  }

  // Routes what has arrived of a round, or ends it. Returns whether it did, after which it or
  // another round may be able to move again.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it may be the one that is erased.
  bool Move(RoundPtr round) {
    if (round->routing || !round->roster().full()) return false;
    StrictRound::Batch batch = round->TakeBatch(kMaxBatchBytes);
    if (batch.empty()) return FinishIfDone(round);
    int64_t bytes = 0;
    for (const SliceRouter& router : batch) bytes += router.slice().length * router.giver_count();
    if (bytes > kMaxUnpostedBytes) {
      RouteOnExecutor(round, std::move(batch));
      return false;
    }
    absl::Status status;
    for (SliceRouter& router : batch) status.Update(round->Route(router));
    Deliver(*round, batch, status);
    return true;
  }

  void RouteOnExecutor(const RoundPtr& round, StrictRound::Batch batch) {
    round->routing = true;
    ++routing_;
    context_.executor.Post(
        [this, self = shared_from_this(), round, batch = std::move(batch)]() mutable {
          const absl::Status status = context_.executor.ParallelFor(
              batch.size(), [&](size_t i) { return round->Route(batch[i]); });
          const JobLock lock(*this);
          round->routing = false;
          --routing_;
          if (!over_) Deliver(*round, batch, status);
        });
  }

  void Deliver(StrictRound& round, const StrictRound::Batch& batch, const absl::Status& status) {
    if (absl::IsResourceExhausted(status)) return Stop(OutOfMemory(status));
    if (!status.ok()) return Fail(std::string(status.message()));
    round.Deliver(batch);
    if (!round.all_taken()) FlushRanks(round);
  }

  void FlushRanks(const StrictRound& round) {
    for (const int rank : round.roster().ranks()) FlushLater(rank);
  }

  bool FinishIfDone(const RoundPtr& round) {
    if (round->all_taken()) FlushRanks(*round);
    if (!round->Finish()) {
      for (const int rank : round->roster().ranks()) {
        if (!over_ && round->IsCutOff(rank)) OnLost(rank, "was lost");
      }
      return false;
    }
    metrics().CountCompletedRound(now() - round->opened());
    if (round->kind() == kSend) {
      matched_.erase(round->roster().of(round->roster().ranks()[0]).match);
    } else {
      collectives_.pop_front();
      ++completed_rounds_;
    }
    return true;
  }

  std::vector<RankState> ranks_;
  std::deque<RoundPtr> collectives_;  // The open ones, oldest first.
  Matcher matcher_;
  std::map<uint64_t, RoundPtr> matched_;  // The open sends, by Contribution::match.
  uint64_t last_match_ = 0;
  bool has_sends_ = false;  // A send or a receive began before any rank left.
  int routing_ = 0;         // How many batches the executor has.
  int first_to_leave_ = 0;  // Set once the job is closed.
  absl::Status ending_;     // What the members get once the job is over.

  // The rank that caused the end, and the status that it gets in place of `ending_`.
  std::optional<std::pair<int, absl::Status>> culprit_;
};

}  // namespace

std::shared_ptr<Job> MakeStrictJob(JobContext& context, const JoinParams& first) {
  return std::make_shared<StrictJob>(context, first);
}

}  // namespace fanfold::server
