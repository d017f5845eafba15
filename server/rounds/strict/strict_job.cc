// A job in which every rank takes part in every round. Rounds are reduced as their bytes arrive:
// credits bound what each worker has sent ahead, and its backlog what it has yet to read.

#include <algorithm>
#include <deque>

#include "base/status.h"
#include "server/rounds/strict/strict_round.h"

namespace fanfold::server {
namespace {

// Up to this many input bytes are reduced on the spot, in less time than a change of thread saves.
constexpr int64_t kMostInlineBytes = 4 << 20;

// A failure waits for the batch in progress, so a batch reads no more than this.
constexpr int64_t kMostBatchBytes = 256 << 20;

// With a larger one, gRPC's buffers outgrow the cache and malloc's free pages, and a round over
// loopback takes a sixth longer.
int64_t WindowBytes(int64_t memory_limit, int world_size) {
  return std::clamp(memory_limit / 4 / world_size, kSmallestWindow, 2 * kSmallestWindow);
}

class StrictJob final : public Job {
 public:
  StrictJob(JobContext& context, const JoinParams& first)
      : Job(context, first),
        window_(WindowBytes(context.parts.pool.limit_bytes(), config_.world_size)),
        senders_(config_.world_size) {}

 private:
  using Code = absl::StatusCode;
  using Slices = std::vector<StrictRound::Slice>;

  struct Sender {
    uint64_t next_round = 0;
    uint64_t upload_round = 0;  // No round before it lacks this rank's bytes.
    int64_t credit = 0;
    bool turned_away = false;  // It asked a draining server for a new round.
  };

  absl::StatusOr<int> ChooseRank(const JoinParams& params) override {
    const int rank = *params.rank;
    if (members_[rank].channel == nullptr) return rank;
    return Failure(Code::kInvalidArgument,
                   base::Cat("a duplicate rank: ", NameWorker(rank), " has already joined"));
  }

  void OnAdmitted(int rank) override { Grant(rank, window_); }

  void Grant(int rank, int64_t bytes) {
    senders_[rank].credit += bytes;
    Channel(rank).Grant(bytes);
  }

  StrictRound& round(uint64_t position) const { return *rounds_[position - completed_rounds_]; }

  void OnContribution(int rank, uint64_t /*tag*/,
                      absl::StatusOr<Contribution> contribution) override {
    Sender& sender = senders_[rank];
    const uint64_t position = sender.next_round;
    const bool opens = position == completed_rounds_ + rounds_.size();
    sender.turned_away |= opens && context_.draining;
    if (sender.turned_away) return;
    if (!contribution.ok()) return Blame(rank, contribution.status());
    if (contribution->ring != nullptr) {
      contribution->ring->Listen([weak = weak_from_this()] {
        if (const std::shared_ptr<Job> self = weak.lock()) self->Resume();
      });
    }
    if (opens) {
      rounds_.push_back(std::make_shared<StrictRound>(config_, rank, *std::move(contribution)));
    } else {
      StrictRound& open = round(position);
      const absl::Status agree = CheckAgree(rank, *contribution, open.first_rank(), open.first());
      if (!agree.ok())
        return Fail(base::Cat("in round ", position, ", ", std::string(agree.message())));
      open.Add(rank, *std::move(contribution));
    }
    ++sender.next_round;
    if (opens && round(position).unsent_bytes(rank) > 0) {
      const int64_t held =
          std::min(round(position).share_bytes(), window_) * (config_.world_size + 1);
      if (const absl::Status room = context_.parts.pool.CheckRoom(held); !room.ok())
        return Stop(OutOfMemory(room));
    }
    if (round(position).full())
      metrics().CountStragglerWait(Clock::now() - round(position).opened(), 0);
  }

  // The round that the rank's next chunk belongs to, if any.
  StrictRound* Upload(int rank) {
    Sender& sender = senders_[rank];
    uint64_t& position = sender.upload_round;
    for (position = std::max(position, completed_rounds_); position < sender.next_round;
         ++position) {
      if (round(position).unsent_bytes(rank) > 0) return &round(position);
    }
    return nullptr;
  }

  void OnChunk(int rank, uint64_t tag, base::ChunkSource& chunk) override {
    const auto bytes = static_cast<int64_t>(chunk.size());
    Sender& sender = senders_[rank];
    StrictRound* upload = Upload(rank);
    if (upload == nullptr && sender.turned_away) return;
    if (upload == nullptr || upload->of(rank).tag != tag || bytes > upload->unsent_bytes(rank))
      return Blame(
          rank, base::Invalid("its chunks are out of order, or hold more than its shapes declare"));
    if (bytes > sender.credit)
      return Blame(rank,
                   base::Invalid("it sent ", bytes, " bytes with a credit of ", sender.credit));
    sender.credit -= bytes;
    const absl::Status status = upload->Receive(rank, chunk, context_.parts.pool);
    if (!status.ok()) Stop(OutOfMemory(status));
  }

  void OnLost(int rank, const std::string& how) override {
    Fail(base::Cat(NameWorker(rank), " ", how));
  }

  void OnTick(Clock::time_point now) override {
    auto due = Clock::time_point::max();
    for (const std::shared_ptr<StrictRound>& open : rounds_) {
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (open->has(rank)) due = std::min(due, open->of(rank).deadline);
      }
    }
    if (due > now) return context_.alarm.Set(due);
    const std::vector<int> missing = Missing(*rounds_.front());
    Fail(base::Cat("round ", completed_rounds_, " (", KindName(rounds_.front()->first().kind),
                   ") timed out", missing.empty() ? "" : " waiting for ", NameRanks(missing)));
  }

  // Those who have not arrived or, once all have, those who are slow to send or to read.
  std::vector<int> Missing(const StrictRound& open) const {
    std::vector<int> missing;
    const bool running = open.full() && &open == rounds_.front().get();
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (running ? open.starved_by(rank) || members_[rank].channel->backlog() >= window_
                  : !open.has(rank))
        missing.push_back(rank);
    }
    return missing;
  }

  std::vector<JobReport::Round> OpenRounds(Clock::time_point now) const override {
    std::vector<JobReport::Round> reports;
    for (const std::shared_ptr<StrictRound>& open : rounds_) {
      JobReport::Round report{completed_rounds_ + reports.size(),
                              open->first().kind,
                              now - open->opened(),
                              {},
                              Missing(*open)};
      for (int rank = 0; rank < config_.world_size; ++rank) {
        if (!std::ranges::binary_search(report.missing, rank)) report.arrived.push_back(rank);
      }
      reports.push_back(std::move(report));
    }
    return reports;
  }

  absl::Status OutOfMemory(const absl::Status& why) const {
    metrics().CountRefusal(Refusal::kMemory);
    return Failure(why.code(), base::Cat("a round ", std::string(why.message())));
  }

  void Fail(const std::string& message) { Stop(Failure(Code::kAborted, message)); }

  // The rank gets the error's own code, and the others ABORTED.
  void Blame(int rank, const absl::Status& why) {
    const std::string message = base::Cat("rank ", rank, ": ", std::string(why.message()));
    culprit_ = {rank, Failure(why.code(), message)};
    Fail(message);
  }

  // Between rounds, it is the next one that fails.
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
    while (!over_ && !busy_ && Work()) {
    }
    for (int rank = 0; rank < config_.world_size && !rounds_.empty(); ++rank) {
      if (rounds_.front()->lost_ring(rank)) OnLost(rank, "was lost");
    }
    if (!over_) LetLeave();
    if (!over_ && context_.draining && rounds_.empty())
      End(absl::UnavailableError("the server is stopping"));
    // A batch may be writing to the workers' memory, which is theirs again once they hear.
    if (!over_ || busy_) return;
    if (culprit_) Dismiss(culprit_->first, culprit_->second);
    DismissAll(ending_);
  }

  void LetLeave() {
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (!members_[rank].leaving) continue;
      if (Upload(rank) != nullptr)
        return Blame(rank, base::Invalid("it left in the middle of an upload"));
      if (senders_[rank].next_round > completed_rounds_) continue;
      culprit_ = {rank, absl::OkStatus()};
      metrics().CountAbortedRounds(rounds_.size());
      return End(Failure(Code::kAborted, base::Cat(NameWorker(rank), " has left")));
    }
  }

  // Takes the first round a step further, if it can.
  bool Work() {
    if (rounds_.empty() || !rounds_.front()->full()) return false;
    const std::shared_ptr<StrictRound> open = rounds_.front();
    Slices slices = TakeSlices(*open);
    if (slices.empty() && !open->all_taken()) return false;
    const auto compute = [this, open](Slices& batch) {
      return context_.Spread(batch.size(),
                             [&](size_t i) { return open->Compute(batch[i], context_); });
    };
    int64_t bytes = 0;
    for (const StrictRound::Slice& slice : slices) bytes += slice.length * config_.world_size;
    if (bytes <= kMostInlineBytes) {
      absl::Status status;
      for (StrictRound::Slice& slice : slices) status.Update(open->Compute(slice, context_));
      Deliver(slices, status);
      return true;
    }
    busy_ = true;
    context_.crew.Post(
        [this, self = shared_from_this(), compute, slices = std::move(slices)]() mutable {
          const absl::Status status = compute(slices);
          const JobLock lock(*this);
          busy_ = false;
          if (!over_) Deliver(slices, status);
        });
    return false;
  }

  Slices TakeSlices(StrictRound& open) const {
    const int64_t copies = open.first().kind == RoundKind::kAllGather ? config_.world_size : 1;
    int64_t room = kMostBatchBytes / config_.world_size;
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (open.DeliveryTo(rank) != RoundOutput::Delivery::kShared)
        room = std::min(room, window_ - members_[rank].channel->backlog());
    }
    Slices slices;
    while (room > 0) {
      std::optional<StrictRound::Slice> slice = open.TakeSlice();
      if (!slice) break;
      room -= slice->length * copies;
      slices.push_back(*std::move(slice));
    }
    return slices;
  }

  void Deliver(const Slices& slices, const absl::Status& status) {
    if (absl::IsResourceExhausted(status)) return Stop(OutOfMemory(status));
    if (!status.ok()) return Fail(std::string(status.message()));
    StrictRound& open = *rounds_.front();
    for (const StrictRound::Slice& slice : slices) open.Keep(slice);
    for (int rank = 0; rank < config_.world_size; ++rank) DeliverTo(rank, open, slices);
    announced_ = !open.all_taken();
    if (announced_) return;
    metrics().CountCompletedRound(Clock::now() - open.opened());
    rounds_.pop_front();
    ++completed_rounds_;
  }

  void DeliverTo(int rank, const StrictRound& open, const Slices& slices) {
    const Contribution& given = open.of(rank);
    const RoundOutput::Delivery delivery = open.DeliveryTo(rank);
    const bool streamed = delivery == RoundOutput::Delivery::kStreamed;
    if (streamed ? !announced_ : open.all_taken())
      Channel(rank).Answer(given.tag, open.output(), delivery);
    int64_t consumed = 0, shared_in = 0, shared_out = 0;
    for (const StrictRound::Slice& slice : slices) {
      const auto source = given.items[slice.item].source;
      if (source == Contribution::Item::Source::kChunked) consumed += slice.length;
      if (source == Contribution::Item::Source::kShared || given.ring) shared_in += slice.length;
      if (given.ring && slice.ends_stripe) given.ring->Return();
      if (delivery == RoundOutput::Delivery::kShared) shared_out += slice.length;
      for (size_t i = 0; streamed && i < slice.results.size(); ++i)
        Channel(rank).SendChunk(given.tag, slice.results[i]);
    }
    if (consumed > 0) Grant(rank, consumed);
    if (shared_in > 0) metrics().CountBytes(Traffic::kSharedIn, shared_in);
    if (given.kind == RoundKind::kAllGather) shared_out *= config_.world_size;
    if (shared_out > 0) metrics().CountBytes(Traffic::kSharedOut, shared_out);
  }

  const int64_t window_;
  std::vector<Sender> senders_;                      // By rank.
  std::deque<std::shared_ptr<StrictRound>> rounds_;  // The open ones.
  bool announced_ = false;  // Whether the first one's streamed results have begun.
  bool busy_ = false;       // Whether the crew has a batch of its slices.
  absl::Status ending_;
  std::optional<std::pair<int, absl::Status>> culprit_;  // Whose stream ends otherwise.
};

}  // namespace

std::shared_ptr<Job> MakeStrictJob(JobContext& context, const JoinParams& first) {
  return std::make_shared<StrictJob>(context, first);
}

}  // namespace fanfold::server
