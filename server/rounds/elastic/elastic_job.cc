// An elastic round holds whole contributions, so that half an upload never counts. The last results
// are cached for workers that are late or that ask again.

#include "server/rounds/elastic/elastic_job.h"

#include "base/status.h"
#include "server/rounds/elastic/elastic_calls.h"
#include "server/rounds/elastic/result_cache.h"

namespace fanfold::server {
namespace {

// A job that a rejoining worker starts afresh waits this long for absent ranks. Otherwise the first
// worker back after a restart would close rounds without the rest.
constexpr std::chrono::seconds kRejoinWindow{2};

class ElasticJob final : public ElasticCalls {
 public:
  ElasticJob(JobContext& context, const JoinParams& first, std::shared_ptr<JobHistory> history)
      : ElasticCalls(context, first, std::move(history)) {
    if (first.rejoin) rejoin_window_end_ = now() + kRejoinWindow;
  }

 private:
  absl::Status CheckSupported(const Contribution& contribution) const override {
    return CheckElasticContribution(contribution);
  }

  // Moves the worker's open contributions to its new rank. That frees its old rank in each round,
  // so the worker who holds the old rank can count: its contribution moves too, or its call is
  // entered.
  void OnAdmitted(int rank) override {
    history_->RecordJoin(config_, rank, members_[rank].host, members_[rank].pid);
    for (auto& [id, round] : rounds_) {
      for (std::optional<int> freed = rank; freed;) freed = round.MoveToCurrentRank(Holder(*freed));
    }
    for (const CallPtr& call : CallsWhere([](const PendingCall& call) { return call.displaced; }))
      Enter(call);
  }

  bool InOpenRound(int rank) const override {
    return std::ranges::any_of(rounds_, [&](const auto& entry) { return entry.second.has(rank); });
  }

  void Stop(const absl::Status& why) override {
    over_ = true;
    metrics().CountAbortedRounds(
        std::ranges::count(rounds_, false, [](const auto& entry) { return entry.second.closed; }));
    calls_.clear();
    rounds_.clear();
    results_ = {};
    DismissAll(why);
  }

  void AnswerFrom(const CallPtr& call, const ElasticRound& round, const Result& result) {
    if (!result.ok()) return Answer(call, result);
    const Contributor worker = Holder(call->rank());
    std::shared_ptr<const RoundOutput> output =
        round.OutputFor(worker, call->held_version, *result);
    if (round.counts(worker)) return Answer(call, output);
    const auto late = std::make_shared<RoundOutput>(*output);
    late->lateness = std::chrono::ceil<std::chrono::microseconds>(
        std::max(call->arrival, round.closed_at) - round.first_arrival);
    history_->RecordLateCall(worker.rank, call->round, late->lateness);
    Answer(call, Result(late));
  }

  void AnswerWithStep(const CallPtr& call, absl::StatusOr<RoundOutput> latest) {
    if (latest.ok()) results_.RecordStep(call->rank(), call->round.fragment, latest->step);
    Answer(call, ToResult(std::move(latest)));
  }

  void OnCall(const CallPtr& call) override {
    const uint64_t weights_epoch = call->contribution.weights_epoch;
    weights_epoch != 0 && weights_epoch != epoch_ ? CheckWeightsSurvived(call) : Serve(call);
  }

  // A job that has started afresh may be at another step than the one that the deltas are for. The
  // worker then gets the job's weights, unless an earlier attempt at this call has counted already.
  void CheckWeightsSurvived(const CallPtr& call) {
    RunBlocking(
        [this, step = call->contribution.Outline(), worker = Holder(call->rank())] {
          return fragments_.LatestAfterRestart(step, worker.worker_id);
        },
        [this, call](absl::StatusOr<RoundOutput> latest) {
          if (!Unanswered(call)) return;
          const bool survived =
              latest.ok() && (latest->step == call->round.key || HasCounted(*call));
          survived ? Serve(call) : AnswerWithStep(call, std::move(latest));
        });
  }

  bool HasCounted(const PendingCall& call) const {
    const ResultCache::Entry* cached = results_.Find(call.round);
    return cached != nullptr && cached->round.counts(Holder(call.rank()));
  }

  // Takes a new call to its round, or to the job's weights.
  void Serve(const CallPtr& call) {
    const RoundKind kind = call->round.kind;
    if (const absl::Status finite = AdoptWholeTensors(call->contribution); !finite.ok())
      return RefuseTensors(call, finite);
    if (EnterKnownRound(call)) return;
    if (context_.draining && kind != kLatest)
      return Answer(call, absl::UnavailableError("the server is stopping"));
    if (kind == kAllReduce) return OpenRound(call, {});
    if (kind == kInit) return ServeInit(call);
    const Contribution outline = call->contribution.Outline();
    if (kind == kLatest) {
      return RunBlocking([this, outline] { return fragments_.Latest(outline); },
                         std::bind_front(&ElasticJob::AnswerWithStep, this, call));
    }
    RunBlocking([this, outline] { return fragments_.CheckStep(outline); },
                [this, call](const absl::StatusOr<Footprint>& footprint) {
                  if (!Unanswered(call) || EnterKnownRound(call)) return;
                  if (footprint.ok()) return OpenRound(call, *footprint);
                  if (absl::IsInvalidArgument(footprint.status())) CountRefusal(call->rank());
                  Answer(call, footprint.status());
                });
  }

  // Answers an init, or takes its upload if its fragment has no weights.
  void ServeInit(const CallPtr& call) {
    RunBlocking(
        [this, outline = call->contribution.Outline()] { return fragments_.Compare(outline); },
        [this, call](absl::StatusOr<std::optional<RoundOutput>> output) {
          if (!output.ok()) return Answer(call, output.status());
          if (*output) return AnswerWithStep(call, **std::move(output));
          if (!Unanswered(call) || call->upload != nullptr || !call->contribution.source) return;
          // Workers that start together all upload, and only one of the uploads becomes the
          // weights.
          const bool first = InitsOf(call->round.fragment).empty() && setting_ == 0;
          const int64_t bytes = BytesToHold(call->contribution);
          if (first) MakeRoom(bytes);
          const absl::Status room = CheckRoomForWeights(context_, key_, call->contribution);
          if (!room.ok() &&
              (first || call->contribution.byte_count() > context_.pool.limit_bytes()))
            return Answer(call, room);
          StartUpload(call, {.headroom = first ? 0 : bytes, .recycled = bytes});
        });
  }

  // The inits of a fragment that are uploading.
  std::vector<CallPtr> InitsOf(const std::string& fragment) const {
    return CallsWhere([&](const PendingCall& call) {
      return call.round.kind == kInit && call.round.fragment == fragment && call.upload != nullptr;
    });
  }

  void SetWeights(const CallPtr& call, HeldContribution whole) {
    ++setting_;
    RunBlocking(
        [this, held = std::move(whole)]() mutable -> absl::StatusOr<std::pair<bool, RoundOutput>> {
          HeldContribution whole = std::move(held);
          FANFOLD_ASSIGN_OR_RETURN(std::optional<RoundOutput> output,
                                   fragments_.Compare(whole.contribution));
          if (output) return std::pair(false, *std::move(output));
          FANFOLD_RETURN_IF_ERROR(whole.ReadIntoMemory(context_.pool));
          FANFOLD_ASSIGN_OR_RETURN(const bool first, fragments_.Init(whole.contribution));
          return std::pair(first, RoundOutput());
        },
        [this, call](absl::StatusOr<std::pair<bool, RoundOutput>> result) {
          --setting_;
          if (!result.ok()) return Answer(call, result.status());
          // The cached steps belong to weights that have since been removed.
          if (result->first) results_.ForgetSteps(call->round.fragment);
          AnswerWithStep(call, std::move(result->second));
          for (const CallPtr& other : InitsOf(call->round.fragment)) ServeInit(other);
        });
  }

  // Answers the call or enters it, if its round is open or cached. Returns whether it was.
  bool EnterKnownRound(const CallPtr& call) {
    const ResultCache::Entry* kept = results_.Find(call->round);
    const auto open = rounds_.find(call->round);
    if (kept == nullptr && open == rounds_.end()) return false;
    const ElasticRound& round = kept != nullptr ? kept->round : open->second;
    const int rank = call->rank();
    if (call->round.kind == kStep) results_.RecordStep(rank, call->round.fragment, call->round.key);
    if (const absl::Status agrees = round.CheckAgrees(rank, call->contribution); !agrees.ok()) {
      const auto refuse = [&](const CallPtr& refused) {
        CountRefusal(refused->rank());
        Answer(refused, base::Annotate(agrees, base::Cat("key ", call->round.key)));
      };
      // A wrong first contribution must not block the key once its worker has stopped waiting, nor
      // end the workers that were there before it.
      if (kept == nullptr && (Abandoned(call->round) || OverrulesNewcomers(*call))) {
        std::ranges::for_each(CallsIn(call->round), refuse);
        Cancel(call->round);
        return false;
      }
      if (kept == nullptr) open->second.last_refusal = std::string(agrees.message());
      refuse(call);
    } else if (kept != nullptr) {
      RecordWhetherCounted(rank, call->round, round.counts(Holder(rank)));
      AnswerFrom(call, round,
                 kept->output != nullptr ? Result(kept->output) : NoLongerKept(call->round));
    } else {
      call->in_round = true;
      RecordRetry(rank, call->round);
      Enter(call);
    }
    return true;
  }

  // Decides whether a call in a round contributes, or only waits for the result.
  void Enter(const CallPtr& call) {
    const ElasticRound& round = rounds_.at(call->round);
    const int rank = call->rank();
    if (round.closed || round.counts(Holder(rank))) return Discard(*call);
    call->displaced = round.has(rank);
    if (call->displaced) return;
    const HoldLimits limits = round.hold_limits();
    MakeRoom(BytesToHold(call->contribution) + limits.headroom, /*by_cancelling=*/false);
    StartUpload(call, limits);
  }

  // Whether an open round has nobody waiting for it.
  bool Abandoned(const RoundId& id) const { return !rounds_.at(id).closed && CallsIn(id).empty(); }

  // Whether the call goes on as its worker did in the last step, which counted none of the workers
  // that are in the call's round.
  bool OverrulesNewcomers(const PendingCall& call) const {
    RoundId before = call.round;
    --before.key;
    const ResultCache::Entry* last = before.kind == kStep ? results_.Find(before) : nullptr;
    if (last == nullptr || rounds_.at(call.round).closed) return false;
    const auto was_counted = [&](int rank) { return last->round.counts(Holder(rank)); };
    return was_counted(call.rank()) &&
           last->round.CheckAgrees(call.rank(), call.contribution).ok() &&
           std::ranges::none_of(CallsIn(call.round), was_counted, &PendingCall::rank);
  }

  // Whether the call's round lacks a quorum, even with its uploads, while the job has gone on
  // without the call's worker. After a restart, a worker that was behind can open a round before
  // its key is known to be old.
  bool LeftBehind(const PendingCall& call) const {
    if (!call.in_round || !results_.AdvancedWithout(call.round, Holder(call.rank()))) return false;
    const ElasticRound& round = rounds_.at(call.round);
    const auto uploads = [&](const CallPtr& other) { return !round.has(other->rank()); };
    return !round.closed && round.count() + std::ranges::count_if(CallsIn(call.round), uploads) <
                                config_.min_workers;
  }

  void Cancel(const RoundId& id) {
    rounds_.erase(id);
    metrics().CountAbortedRounds(1);
  }

  // Gives up abandoned rounds and then older results, but only if that frees enough. A contribution
  // that can go to disk cancels no round.
  void MakeRoom(int64_t bytes, bool by_cancelling = true) {
    kernels::BufferPool& pool = context_.pool;
    if (pool.CheckRoom(bytes).ok()) return;
    std::vector<std::function<void()>> evictions;
    int64_t spare = 0;
    for (const auto& [id, round] : rounds_) {
      if (!by_cancelling || !Abandoned(id)) continue;
      spare += round.held_bytes();
      evictions.emplace_back([this, id = id] { Cancel(id); });
    }
    for (std::shared_ptr<const RoundOutput>* output : results_.Evictable()) {
      spare += (*output)->byte_count();
      for (const NamedTensor& item : (*output)->differences)
        spare += item.encoding != nullptr ? item.tensor.byte_count() : 0;
      evictions.emplace_back([output] { output->reset(); });
    }
    if (!pool.CheckRoom(bytes - spare).ok()) return;
    for (const auto& eviction : evictions) {
      if (!pool.CheckRoom(bytes).ok()) eviction();
    }
  }

  void OpenRound(const CallPtr& call, const Footprint& footprint) {
    if (call->round.kind == kAllReduce && results_.TooOld(call->round))
      return Answer(call, NoLongerKept(call->round));
    MakeRoom(ElasticRound::BytesToOpen(call->contribution, footprint));
    absl::StatusOr<ElasticRound> round =
        ElasticRound::Open(call->contribution, footprint, context_);
    if (!round.ok()) return Answer(call, round.status());
    rounds_.emplace(call->round, *std::move(round));
    EnterKnownRound(call);
  }

  void OnUploaded(const CallPtr& call, HeldContribution whole) override {
    if (!call->in_round) return SetWeights(call, std::move(whole));
    rounds_.at(call->round).Add(Holder(call->rank()), std::move(whole));
  }

  std::vector<CallPtr> CallsIn(const RoundId& id) const {
    return CallsWhere([&](const PendingCall& call) { return call.in_round && call.round == id; });
  }

  // The ranks with no contribution in the round. With `awaited`, only those that the round still
  // waits for once it has its quorum.
  std::vector<int> Missing(const RoundId& id, bool awaited) const {
    const ElasticRound& round = rounds_.at(id);
    std::vector<int> missing;
    for (int rank = 0; rank < config_.world_size && !round.closed; ++rank) {
      if (!round.has(rank) && (!awaited || IsAwaited(rank, id))) missing.push_back(rank);
    }
    return missing;
  }

  void Advance() override {
    if (over_ || std::ranges::none_of(members_, &Member::seen)) return;
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (!members_[rank].leaving) continue;
      const auto waits = [&](const PendingCall& call) {
        return call.rank() == rank && !call.upload;
      };
      if (CallsWhere(waits).empty()) Drop(rank, absl::OkStatus());
    }
    if (Connected() == 0 || (context_.draining && calls_.empty()))
      return Stop(absl::UnavailableError("the server is stopping"));
    for (const CallPtr& call :
         CallsWhere([&](const PendingCall& call) { return LeftBehind(call); }))
      Answer(call, NoLongerKept(call->round));
    metrics().CountAbortedRounds(std::erase_if(rounds_, [&](const auto& entry) {
      const auto& [id, round] = entry;
      return (round.count() == 0 || results_.TooOld(id)) && Abandoned(id);
    }));
    for (auto& [id, round] : rounds_) CloseIfDue(id, round, now());
  }

  void CloseIfDue(const RoundId& id, ElasticRound& round, Clock::time_point now) {
    if (round.closed || round.count() < config_.min_workers) return;
    if (!round.quorum_time) round.quorum_time = now;
    const size_t stragglers = Missing(id, true).size();
    Clock::time_point due = *round.quorum_time + config_.straggler_wait;
    if (stragglers == 0) due = std::min(due, rejoin_window_end_);
    if (round.count() < config_.world_size && now < due) return context_.timer.WakeBy(due);
    metrics().CountStragglerWait(now - round.opened, stragglers);
    for (const CallPtr& call : CallsIn(id)) Discard(*call);
    RunBlocking(round.Close(context_, fragments_), [this, id](absl::StatusOr<RoundOutput> output) {
      Finish(id, ToResult(std::move(output)));
    });
  }

  // A round that failed is not kept, so its key can be tried again.
  void Finish(const RoundId& id, Result result) {
    if (absl::IsInvalidArgument(result.status()))
      result = absl::AbortedError(result.status().message());
    ElasticRound round = std::move(rounds_.extract(id).mapped());
    if (result.ok()) RecordRound(id, round);
    for (const CallPtr& call : CallsIn(id)) {
      const int rank = call->rank();
      if (result.ok()) RecordWhetherCounted(rank, id, round.counts(Holder(rank)));
      AnswerFrom(call, round, result);
    }
    if (!result.ok()) return metrics().CountAbortedRounds(1);
    metrics().CountCompletedRound(now() - round.opened);
    ++completed_rounds_;
    const int64_t step_bytes = round.footprint.needed - round.footprint.settled;
    results_.Insert(id, {std::move(round), *result});
    // The rounds of other fragments that are open already count on this room.
    MakeRoom(step_bytes, /*by_cancelling=*/false);
  }

  // Names a rank that the round lacks and that waits in another fragment, if there is one.
  std::string DescribeOtherFragment(const RoundId& id) const {
    for (const auto& [other_id, other] : rounds_) {
      if (other_id.kind != id.kind || other_id.fragment == id.fragment) continue;
      for (const int rank : Missing(id, false)) {
        if (other.has(rank))
          return base::Cat("rank ", rank, " has stepped ", NameFragment(other_id.fragment),
                           " instead");
      }
    }
    return "";
  }

  void OnTick() override {
    const Clock::time_point now = this->now();
    for (auto& [id, round] : rounds_) CloseIfDue(id, round, now);
    for (const auto& [id, call] : calls_) {
      if (call->deadline > now) context_.timer.WakeBy(call->deadline);
    }
    for (const CallPtr& call :
         CallsWhere([&](const PendingCall& call) { return call.deadline <= now; })) {
      std::string message = base::Cat(call->round.kind.name, " timed out");
      if (call->in_round && !rounds_.at(call->round).closed) {
        const ElasticRound& round = rounds_.at(call->round);
        absl::StrAppend(&message, " at key ", call->round.key, " with ", round.count(),
                        " in and min_workers ", config_.min_workers, ", waiting for ",
                        NameRanks(Missing(call->round, round.quorum_time.has_value())));
        for (const std::string& refusal :
             {round.last_refusal, DescribeRefusal(call->round), DescribeOtherFragment(call->round)})
          absl::StrAppend(&message, refusal.empty() ? "" : "; ", refusal);
      }
      Answer(call, absl::AbortedError(message));
    }
  }

  std::vector<JobReport::Round> OpenRounds() const override {
    std::vector<JobReport::Round> reports;
    for (const auto& [id, round] : rounds_) {
      JobReport::Round report{
          id.key,     id.kind, now() - round.opened, round.contributors, Missing(id, false),
          id.fragment};
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (round.has(rank)) report.arrived.push_back(rank);
      }
      reports.push_back(std::move(report));
    }
    return reports;
  }

  std::map<RoundId, ElasticRound> rounds_;  // Open, or closed and being reduced.
  ResultCache results_;
  Clock::time_point rejoin_window_end_;
  int setting_ = 0;  // The inits that have arrived whole, and have not been answered.
  Fragments fragments_{context_, key_, {epoch_, config_.durable, &over_}};
};

}  // namespace

std::shared_ptr<Job> MakeElasticJob(JobContext& context, const JoinParams& first,
                                    std::shared_ptr<JobHistory> history) {
  return std::make_shared<ElasticJob>(context, first, std::move(history));
}

}  // namespace fanfold::server
