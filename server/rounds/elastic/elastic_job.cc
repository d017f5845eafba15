// An elastic round holds whole contributions, so that half an upload never counts. The last results
// are cached for workers that are late or that ask again.

#include "server/rounds/elastic/elastic_job.h"

#include <deque>

#include "base/status.h"
#include "server/rounds/elastic/elastic_members.h"
#include "server/rounds/elastic/result_cache.h"
#include "server/rounds/elastic/upload.h"

namespace fanfold::server {
namespace {

// A job that a rejoining worker starts afresh waits this long for absent ranks. Otherwise the first
// worker back after a restart would close rounds without the rest.
constexpr std::chrono::seconds kRejoinWindow{2};

class ElasticJob final : public ElasticMembers {
 public:
  ElasticJob(JobContext& context, const JoinParams& first) : ElasticMembers(context, first) {
    if (first.rejoin) rejoin_window_end_ = now() + kRejoinWindow;
  }

 private:
  using CallId = std::pair<int, uint64_t>;  // Rank and tag.
  using Result = absl::StatusOr<std::shared_ptr<const RoundOutput>>;

  // A contribution that has not been answered.
  struct PendingCall {
    CallId id;
    RoundId round;
    Contribution contribution;  // Emptied once it has arrived whole, or is not wanted.
    std::shared_ptr<SliceSink> sink;
    Clock::time_point deadline;
    uint64_t held_version = 0;
    bool takes_ties = false;
    bool in_round = false;
    bool displaced = false;        // Its round holds another worker's contribution under its rank.
    std::optional<Upload> upload;  // Set while its bytes are arriving.
  };
  using CallPtr = std::shared_ptr<PendingCall>;

  absl::Status CheckSupported(const Contribution& contribution) const override {
    return CheckElasticContribution(contribution);
  }

  // Moves the worker's open contributions to its new rank. That frees its old rank in each round,
  // so the worker who holds the old rank can count: its contribution moves too, or its call is
  // entered.
  void OnAdmitted(int rank) override {
    for (auto& [id, round] : rounds_) {
      for (std::optional<int> freed = rank; freed;) freed = round.MoveToCurrentRank(Holder(*freed));
    }
    for (const CallPtr& call : CallsWhere([](const PendingCall& call) { return call.displaced; }))
      Enter(call);
  }

  bool InOpenRound(int rank) const override {
    return std::ranges::any_of(rounds_, [&](const auto& entry) { return entry.second.has(rank); });
  }

  void Drop(int rank, const absl::Status& why) override {
    std::erase_if(calls_, [&](const auto& entry) { return entry.first.first == rank; });
    Dismiss(rank, why);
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

  // Runs `work` on the executor without the lock, after the job's earlier blocking work. Then
  // passes its result to `then`, with the lock held, unless the job is over.
  template <typename Work, typename Then>
  void RunBlocking(Work work, Then then) {
    blocking_work_.emplace_back([this, work = std::move(work), then = std::move(then)]() mutable {
      auto result = work();
      const JobLock lock(*this);
      if (!over_) then(std::move(result));
      blocking_work_.pop_front();
      PostNext();
    });
    if (blocking_work_.size() == 1) PostNext();
  }

  void PostNext() {
    if (blocking_work_.empty()) return;
    context_.executor.PostBlocking(
        [self = shared_from_this(), task = std::move(blocking_work_.front())] { task(); });
  }

  bool Unanswered(const CallPtr& call) const {
    const auto found = calls_.find(call->id);
    return found != calls_.end() && found->second == call;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): it may be the one that is erased.
  void Answer(CallPtr call, const Result& result) {
    if (!Unanswered(call)) return;
    calls_.erase(call->id);
    Discard(*call);
    const auto [rank, tag] = call->id;
    if (result.ok()) return SendResult(*call, *result);
    const absl::Status& why = result.status();
    if (absl::IsOutOfRange(why) && Connected() > config_.min_workers)
      RecordWhetherCounted(rank, call->round, false);
    if (absl::IsResourceExhausted(why)) metrics().CountRefusal(Refusal::kMemory);
    Channel(rank).Refuse(
        tag, Failure(why.code(), base::Cat("rank ", rank, ": ", std::string(why.message()))));
  }

  void SendResult(const PendingCall& call, std::shared_ptr<const RoundOutput> output) {
    const int rank = call.id.first;
    if (!output->warning.empty()) Warn(rank, output->warning);
    if (!call.takes_ties && !output->ties.empty()) {
      auto untied = std::make_shared<RoundOutput>(*output);
      untied->ties.clear();
      output = std::move(untied);
    }
    SendWhole(output, *call.sink);
    FlushLater(rank);
  }

  void AnswerFrom(const CallPtr& call, const ElasticRound& round, const Result& result) {
    if (!result.ok()) return Answer(call, result);
    Answer(call, round.OutputFor(Holder(call->id.first), call->held_version, *result));
  }

  void RefuseTensors(const CallPtr& call, const absl::Status& why) {
    RecordRefusal(call->id.first, call->round, why);
    Answer(call, why);
  }

  static Result ToResult(absl::StatusOr<RoundOutput> output) {
    if (!output.ok()) return output.status();
    return std::make_shared<const RoundOutput>(*std::move(output));
  }

  void OnContribution(int rank, uint64_t tag, absl::StatusOr<Contribution> given) override {
    const CallPtr call = calls_[{rank, tag}] =
        std::make_shared<PendingCall>(PendingCall{{rank, tag}});
    if (!given.ok()) return Answer(call, given.status());
    // Each unread result holds memory that the other workers need.
    if (members_[rank].channel->unread_bytes() > context_.pool.limit_bytes() / 4)
      return Answer(
          call, absl::ResourceExhaustedError(
                    "its unread results take a quarter of the memory; --memory-limit raises it"));
    CheckCompressionSuits(rank, *given);
    call->round = {given->kind, given->key};
    call->deadline = given->deadline;
    call->held_version = given->held_version;
    call->takes_ties = given->takes_ties;
    call->sink = std::move(given->sink);
    call->contribution = *std::move(given);
    const uint64_t weights_epoch = call->contribution.weights_epoch;
    weights_epoch != 0 && weights_epoch != epoch_ ? CheckWeightsSurvived(call) : Serve(call);
  }

  // A job that has started afresh may be at another step than the one that the deltas are for. The
  // worker then gets the job's weights, unless an earlier attempt at this call has counted already.
  void CheckWeightsSurvived(const CallPtr& call) {
    RunBlocking([this, key = call->round.second] { return weights_.LatestUnlessAt(key); },
                [this, call](absl::StatusOr<std::optional<RoundOutput>> latest) {
                  if (!Unanswered(call)) return;
                  if (!latest.ok()) return Answer(call, latest.status());
                  if (!*latest || HasCounted(*call)) return Serve(call);
                  Answer(call, ToResult(**std::move(latest)));
                });
  }

  bool HasCounted(const PendingCall& call) const {
    const ResultCache::Entry* cached = results_.Find(call.round);
    return cached != nullptr && cached->round.counts(Holder(call.id.first));
  }

  // Takes a new call to its round, or to the job's weights.
  void Serve(const CallPtr& call) {
    const RoundKind kind = call->round.first;
    if (const absl::Status finite = AdoptWholeTensors(call->contribution); !finite.ok())
      return RefuseTensors(call, finite);
    if (EnterKnownRound(call)) return;
    if (context_.draining && kind != kLatest)
      return Answer(call, absl::UnavailableError("the server is stopping"));
    Contribution outline = call->contribution.Outline();
    if (kind == kAllReduce) return OpenRound(call, {std::move(outline)});

    if (kind == kStep) {
      return RunBlocking([this, outline] { return weights_.CheckStep(outline); },
                         [this, call](const absl::StatusOr<Weights::ResultPlan>& plan) {
                           if (!Unanswered(call) || EnterKnownRound(call)) return;
                           plan.ok() ? OpenRound(call, *plan) : Answer(call, plan.status());
                         });
    }
    const bool init = kind == kInit;
    RunBlocking(
        [this, init, outline] { return init ? weights_.Compare(outline) : weights_.Latest(); },
        [this, init, call](absl::StatusOr<RoundOutput> output) {
          const bool wanted = init && !output.ok() && Unanswered(call);
          wanted ? StartUpload(call) : Answer(call, ToResult(std::move(output)));
        });
  }

  // Answers the call or enters it, if its round is open or cached. Returns whether it was.
  bool EnterKnownRound(const CallPtr& call) {
    const ResultCache::Entry* kept = results_.Find(call->round);
    const auto open = rounds_.find(call->round);
    if (kept == nullptr && open == rounds_.end()) return false;
    const ElasticRound& round = kept != nullptr ? kept->round : open->second;
    const int rank = call->id.first;
    if (const absl::Status agrees = round.CheckAgrees(rank, call->contribution); !agrees.ok()) {
      // A wrong first contribution must not block the key once its worker has stopped waiting.
      if (kept == nullptr && Abandoned(call->round)) {
        Cancel(call->round);
        return false;
      }
      if (kept == nullptr) open->second.last_refusal = std::string(agrees.message());
      Answer(call, base::Annotate(agrees, base::Cat("key ", call->round.second)));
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
    const int rank = call->id.first;
    if (round.closed || round.counts(Holder(rank))) return Discard(*call);
    call->displaced = round.has(rank);
    if (!call->displaced) StartUpload(call);
  }

  // Whether an open round has nobody waiting for it.
  bool Abandoned(RoundId id) const { return !rounds_.at(id).closed && CallsIn(id).empty(); }

  // Whether the call's round lacks a quorum, even with its uploads, while the job has gone on
  // without the call's worker. After a restart, a worker that was behind can open a round before
  // its key is known to be old.
  bool LeftBehind(const PendingCall& call) const {
    if (!call.in_round || !results_.AdvancedWithout(call.round, Holder(call.id.first)))
      return false;
    const ElasticRound& round = rounds_.at(call.round);
    const auto uploads = [&](const CallPtr& other) { return !round.has(other->id.first); };
    return !round.closed && round.count() + std::ranges::count_if(CallsIn(call.round), uploads) <
                                config_.min_workers;
  }

  void Cancel(RoundId id) {
    rounds_.erase(id);
    metrics().CountAbortedRounds(1);
  }

  // Gives up abandoned rounds and then older results, but only if that frees enough.
  void MakeRoom(int64_t bytes) {
    kernels::BufferPool& pool = context_.pool;
    if (pool.CheckRoom(bytes).ok()) return;
    std::vector<std::function<void()>> evictions;
    int64_t spare = 0;
    for (const auto& [id, round] : rounds_) {
      if (!Abandoned(id)) continue;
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

  void OpenRound(const CallPtr& call, const Weights::ResultPlan& plan) {
    if (call->round.first == kAllReduce && results_.TooOld(call->round))
      return Answer(call, NoLongerKept(call->round));
    const int contributors = std::max(config_.min_workers, Connected());
    MakeRoom(ElasticRound::PeakBytes(call->contribution, plan, contributors));
    absl::StatusOr<ElasticRound> round =
        ElasticRound::Open(call->id.first, call->contribution, plan, contributors, context_);
    if (!round.ok()) return Answer(call, round.status());
    rounds_.emplace(call->round, *std::move(round));
    EnterKnownRound(call);
  }

  static void Discard(PendingCall& call) {
    call.contribution = {};
    call.displaced = false;
    call.upload.reset();
  }

  void StartUpload(const CallPtr& call) {
    MakeRoom(call->contribution.byte_count());
    absl::StatusOr<Upload> upload =
        Upload::Start(call->contribution, context_.pool, ResumeCallback());
    if (!upload.ok()) return Answer(call, upload.status());
    call->upload = *std::move(upload);
    FlushLater(call->id.first);
    ContinueUpload(call);
  }

  void ContinueUpload(const CallPtr& call) {
    if (const absl::Status taken = call->upload->TakeArrived(call->contribution); !taken.ok()) {
      RefuseTensors(call, taken);
    } else if (call->upload->done()) {
      OnUploaded(call);
    }
  }

  void OnUploadFailed(int rank, uint64_t tag, const absl::Status& why) override {
    const auto found = calls_.find({rank, tag});
    if (found != calls_.end() && found->second->contribution.source != nullptr)
      RefuseTensors(found->second, why);
  }

  void OnUploaded(const CallPtr& call) {
    Contribution whole = std::exchange(call->contribution, {});
    whole.source = nullptr;
    Discard(*call);
    if (call->in_round)
      return rounds_.at(call->round).Add(Holder(call->id.first), std::move(whole));
    RunBlocking(
        [this, whole = std::move(whole)]() -> absl::StatusOr<std::pair<bool, RoundOutput>> {
          FANFOLD_ASSIGN_OR_RETURN(const bool first, weights_.Init(whole));
          FANFOLD_ASSIGN_OR_RETURN(RoundOutput output, weights_.Compare(whole));
          return std::pair(first, std::move(output));
        },
        [this, call](absl::StatusOr<std::pair<bool, RoundOutput>> result) {
          if (!result.ok()) return Answer(call, result.status());
          // The cached steps belong to weights that have since been removed.
          if (result->first) results_.Forget(kStep);
          Answer(call, ToResult(std::move(result->second)));
        });
  }

  template <typename Wanted>
  std::vector<CallPtr> CallsWhere(Wanted wanted) const {
    std::vector<CallPtr> calls;
    for (const auto& [id, call] : calls_) {
      if (wanted(*call)) calls.push_back(call);
    }
    return calls;
  }

  std::vector<CallPtr> CallsIn(RoundId id) const {
    return CallsWhere([&](const PendingCall& call) { return call.in_round && call.round == id; });
  }

  // The ranks with no contribution in the round. With `awaited`, only those that the round still
  // waits for once it has its quorum.
  std::vector<int> Missing(RoundId id, bool awaited) const {
    const ElasticRound& round = rounds_.at(id);
    std::vector<int> missing;
    for (int rank = 0; rank < config_.world_size && !round.closed; ++rank) {
      if (!round.has(rank) && (!awaited || IsAwaited(rank, id))) missing.push_back(rank);
    }
    return missing;
  }

  void Advance() override {
    if (over_ || std::ranges::none_of(members_, &Member::seen)) return;
    for (const CallPtr& call :
         CallsWhere([](const PendingCall& call) { return call.upload.has_value(); }))
      ContinueUpload(call);
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (!members_[rank].leaving) continue;
      const auto waits = [&](const PendingCall& call) {
        return call.id.first == rank && !call.upload;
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

  void CloseIfDue(RoundId id, ElasticRound& round, Clock::time_point now) {
    if (round.closed || round.count() < config_.min_workers) return;
    if (!round.quorum_time) round.quorum_time = now;
    const size_t stragglers = Missing(id, true).size();
    Clock::time_point due = *round.quorum_time + config_.straggler_wait;
    if (stragglers == 0) due = std::min(due, rejoin_window_end_);
    if (round.count() < config_.world_size && now < due) return context_.timer.WakeBy(due);
    metrics().CountStragglerWait(now - round.opened, stragglers);
    for (const CallPtr& call : CallsIn(id)) Discard(*call);
    RunBlocking(round.Close(context_, weights_), [this, id](absl::StatusOr<RoundOutput> output) {
      Finish(id, ToResult(std::move(output)));
    });
  }

  // A round that failed is not kept, so its key can be tried again.
  void Finish(RoundId id, Result result) {
    if (absl::IsInvalidArgument(result.status()))
      result = absl::AbortedError(result.status().message());
    ElasticRound round = std::move(rounds_.extract(id).mapped());
    for (const CallPtr& call : CallsIn(id)) {
      const int rank = call->id.first;
      if (result.ok()) RecordWhetherCounted(rank, id, round.counts(Holder(rank)));
      AnswerFrom(call, round, result);
    }
    if (!result.ok()) return metrics().CountAbortedRounds(1);
    metrics().CountCompletedRound(now() - round.opened);
    ++completed_rounds_;
    results_.Insert(id, {std::move(round), *result});
  }

  void OnTick() override {
    const Clock::time_point now = this->now();
    for (auto& [id, round] : rounds_) CloseIfDue(id, round, now);
    for (const auto& [id, call] : calls_) {
      if (call->deadline > now) context_.timer.WakeBy(call->deadline);
    }
    for (const CallPtr& call :
         CallsWhere([&](const PendingCall& call) { return call.deadline <= now; })) {
      std::string message = base::Cat(call->round.first.name, " timed out");
      if (call->in_round && !rounds_.at(call->round).closed) {
        const ElasticRound& round = rounds_.at(call->round);
        absl::StrAppend(&message, " at key ", call->round.second, " with ", round.count(),
                        " in and min_workers ", config_.min_workers, ", waiting for ",
                        NameRanks(Missing(call->round, round.quorum_time.has_value())));
        for (const std::string& refusal : {round.last_refusal, DescribeRefusal(call->round)})
          absl::StrAppend(&message, refusal.empty() ? "" : "; ", refusal);
      }
      Answer(call, absl::AbortedError(message));
    }
  }

  std::vector<JobReport::Round> OpenRounds() const override {
    std::vector<JobReport::Round> reports;
    for (const auto& [id, round] : rounds_) {
      JobReport::Round report{id.second, id.first, now() - round.opened, round.contributors,
                              Missing(id, false)};
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (round.has(rank)) report.arrived.push_back(rank);
      }
      reports.push_back(std::move(report));
    }
    return reports;
  }

  std::map<CallId, CallPtr> calls_;
  std::map<RoundId, ElasticRound> rounds_;  // Open, or closed and being reduced.
  ResultCache results_;
  Clock::time_point rejoin_window_end_;
  const Weights weights_{context_, key_, epoch_, &over_};
  std::deque<std::function<void()>> blocking_work_;  // Only the first has been posted.
};

}  // namespace

std::shared_ptr<Job> MakeElasticJob(JobContext& context, const JoinParams& first) {
  return std::make_shared<ElasticJob>(context, first);
}

}  // namespace fanfold::server
