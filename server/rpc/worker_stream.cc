#include "server/rpc/worker_stream.h"

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "server/rpc/codec/contribution_codec.h"
#include "server/rpc/codec/lanes_codec.h"
#include "server/rpc/codec/rounds_codec.h"

namespace fanfold::server {
namespace {

// A message takes no further result, and no chunk, once its results have this size.
constexpr size_t kFullJobMessage = 256 << 10;

// A worker's reason for giving up is passed on to the other workers. This makes it one line of text
// that fits in gRPC's trailers.
std::string CleanFailureText(const std::string& text) {
  constexpr size_t kLongest = 1024;
  std::string clean = text;
  if (clean.size() > kLongest) clean = absl::CHexEscape(text.substr(0, kLongest / 2)) + "...";
  std::ranges::replace_if(
      clean, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  return clean;
}

}  // namespace

absl::Status WorkerStream::Take(const grpc::ByteBuffer& frame, Clock::time_point now) {
  const auto received = received_.New<v1::WorkerMessage>();
  v1::WorkerMessage& message = *received;
  wire::Chunk chunk;
  FANFOLD_RETURN_IF_ERROR(wire::ParseFrame(frame, message, chunk));
  if (message.has_join() == member_.has_value())
    return base::Invalid("the first message, and no other, must hold a join");
  if (message.has_join())
    FANFOLD_RETURN_IF_ERROR(Join(DecodeJoinParams(message.join()), message.lanes().wanted()));
  FANFOLD_RETURN_IF_ERROR(OpenLanes(message.lanes(), lanes_.get()));
  if (!message.lanes().opened().empty()) lanes_->PlanAhead();
  const auto& [job, id] = *member_;
  const ContributionSender sender{*job,
                                  id.rank,
                                  queue_,
                                  *chunks_,
                                  lane_transport_.get(),
                                  pipes_.get(),
                                  services_.pool,
                                  services_.regions,
                                  services_.metrics};
  for (const v1::Contribution& given : message.contributions()) {
    FANFOLD_RETURN_IF_ERROR(OpenTag(given));
    if (given.lane_tag() != 0)
      FANFOLD_RETURN_IF_ERROR(CheckLaneTag(given.lane_tag(), lanes_.get()));
    absl::StatusOr<Contribution> contribution = DecodeContribution(given, sender, now);
    if (contribution.ok()) contribution->may_delete = !scope_.worker;
    job->Contribute(id, given.tag(), std::move(contribution));
    if (given.lane_tag() != 0) lanes_->FinishAnnouncing(given.lane_tag());
  }
  if (const uint64_t tag = message.chunk_tag(); chunk.size() > 0)
    job->ReportUpload(id, tag, chunks_->Receive(tag, chunk));
  if (!message.failure().empty()) job->Lose(id, "gave up: " + CleanFailureText(message.failure()));
  return absl::OkStatus();
}

absl::Status WorkerStream::Join(const JoinParams& params, bool wants_lanes) {
  FANFOLD_RETURN_IF_ERROR(scope_.CheckNamespace(params.job.name_space));
  FANFOLD_RETURN_IF_ERROR(CheckJoinParams(params));
  const JobConfig& config = params.config;
  const int64_t window = WindowBytes(config, services_.pool.limit_bytes());
  chunks_ = config.elastic() ? MakeAcceptReader(queue_) : MakeCreditReader(queue_, window);
  {
    const absl::MutexLock lock(&mutex_);
    policy_ = ChooseSendPolicy(config, services_.pool.limit_bytes());
    first_credit_ = config.elastic() ? 0 : window;
  }
  if (wants_lanes && services_.lanes != nullptr) {
    const StreamKind kind =
        config.elastic() ? StreamKind::kElasticWorker : StreamKind::kStrictWorker;
    lanes_ = StreamLanes::Create(*services_.lanes, kind,
                                 MaxLaneWindowBytes(config, services_.pool.limit_bytes()),
                                 config.world_size, events_);
    queue_->AttachLanes(lanes_);
  }
  FANFOLD_ASSIGN_OR_RETURN(member_, services_.jobs.Join(params, queue_));
  if (lanes_ != nullptr)
    lane_transport_ = std::make_unique<LaneTransport>(lanes_, queue_, member_->job, member_->id);
  if (config.elastic()) {
    pipes_ = std::make_shared<ElasticPipes>(queue_, member_->job, member_->id, services_.metrics,
                                            events_.on_failed);
  }
  return absl::OkStatus();
}

absl::Status WorkerStream::OpenTag(const v1::Contribution& contribution) {
  const absl::MutexLock lock(&mutex_);
  const bool point_to_point = contribution.kind() == v1::Contribution::KIND_SEND ||
                              contribution.kind() == v1::Contribution::KIND_RECV;
  if (point_to_point && open_point_to_point_ == kMaxOpenPointToPoint)
    return absl::ResourceExhaustedError(
        base::Cat("a worker may have ", kMaxOpenPointToPoint, " sends and receives open"));
  if (!point_to_point && open_.size() - open_point_to_point_ == kMaxOpenContributions)
    return absl::ResourceExhaustedError(
        base::Cat("a worker may have ", kMaxOpenContributions, " contributions open"));
  const auto [entry, added] = open_.try_emplace(contribution.tag());
  if (!added) return base::Invalid("tag ", contribution.tag(), " is still in use");
  entry->second.point_to_point = point_to_point;
  if (point_to_point) ++open_point_to_point_;
  for (const v1::Tensor& destination : contribution.destinations())
    entry->second.destinations.push_back(destination.shared());
  return absl::OkStatus();
}

void WorkerStream::Leave() {
  if (member_) member_->job->Leave(member_->id);
}

void WorkerStream::Abandon(const absl::Status& why) {
  if (const std::optional<Jobs::Membership> member = std::exchange(member_, std::nullopt)) {
    const std::string how = absl::IsCancelled(why) || absl::IsUnavailable(why)
                                ? "was lost"
                                : base::Cat("broke the protocol: ", why.message());
    member->job->Lose(member->id,
                      absl::IsUnavailable(why) ? base::Cat(how, " (", why.message(), ")") : how);
  }
  if (lanes_ != nullptr) lanes_->Close();
  if (pipes_ != nullptr) pipes_->Close();
  queue_->Clear();
}

void WorkerStream::OnWritten() {
  if (queue_->TakeRoomGained() && member_) member_->job->Resume();
}

grpc::ByteBuffer WorkerStream::NextFrame() {
  const absl::MutexLock lock(&mutex_);
  size_t bytes = 0;
  while (bytes < kFullJobMessage) {
    std::optional<SendQueue::Result> result = queue_->TakeResult();
    if (!result) break;
    v1::RoundResult& out = *next_.add_results();
    const auto answered = open_.extract(result->tag);
    if (answered.mapped().point_to_point) --open_point_to_point_;
    WriteResult(*std::move(result), answered.mapped().destinations, out);
    bytes += out.ByteSizeLong();
  }
  SendQueue::Chunk chunk;
  if (bytes < kFullJobMessage) chunk = queue_->TakeChunk().value_or(chunk);
  next_.set_chunk_tag(chunk.tag);

  // The notices are taken last, so that a warning is never later than the result that caused it.
  SendQueue::Notices notices = queue_->TakeNotices();
  if (notices.joined) WriteJoined(*notices.joined, policy_, *next_.mutable_joined());
  const int64_t first_credit = notices.joined ? first_credit_ : 0;
  next_.set_credit_bytes(notices.credit_bytes + first_credit);
  next_.set_send_credit_bytes(notices.send_credit_bytes + first_credit);
  next_.mutable_accepted()->Add(notices.accepted.begin(), notices.accepted.end());
  for (std::string& warning : notices.warnings) next_.add_warnings(std::move(warning));

  if (const auto offer = lanes_ != nullptr ? lanes_->TakeOffer() : std::nullopt)
    WriteOffer(*offer, *next_.mutable_lanes());

  const auto& [data, size] = chunk.bytes;
  grpc::ByteBuffer frame = wire::MakeFrame(next_, {data.get(), static_cast<size_t>(size)}, data);
  next_.Clear();
  return frame;
}

}  // namespace fanfold::server
