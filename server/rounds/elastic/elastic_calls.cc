#include "server/rounds/elastic/elastic_calls.h"

#include "base/status.h"

namespace fanfold::server {

void ElasticCalls::PostNext() {
  if (blocking_work_.empty()) return;
  context_.executor.PostBlocking(
      [self = shared_from_this(), task = std::move(blocking_work_.front())] { task(); });
}

void ElasticCalls::OnContribution(int rank, uint64_t tag, absl::StatusOr<Contribution> given) {
  const CallPtr call = calls_[{rank, tag}] =
      std::make_shared<PendingCall>(PendingCall{{rank, tag}});
  if (!given.ok()) return Answer(call, given.status());
  // Each unread result holds memory that the other workers need.
  if (members_[rank].channel->unread_bytes() > context_.pool.limit_bytes() / 4)
    return Answer(call,
                  absl::ResourceExhaustedError(
                      "its unread results take a quarter of the memory; --memory-limit raises it"));
  CheckCompressionSuits(rank, *given);
  call->round = {given->kind, given->fragment, given->key};
  call->arrival = now();
  call->deadline = given->deadline;
  call->held_version = given->held_version;
  call->takes_ties = given->takes_ties;
  call->sink = std::move(given->sink);
  call->contribution = *std::move(given);
  call->contribution.rank = rank;
  OnCall(call);
}

void ElasticCalls::Drop(int rank, const absl::Status& why) {
  std::erase_if(calls_, [&](const auto& entry) { return entry.first.first == rank; });
  Dismiss(rank, why);
}

bool ElasticCalls::Unanswered(const CallPtr& call) const {
  const auto found = calls_.find(call->id);
  return found != calls_.end() && found->second == call;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it may be the one that is erased.
void ElasticCalls::Answer(CallPtr call, const Result& result) {
  if (!Unanswered(call)) return;
  calls_.erase(call->id);
  Discard(*call);
  const auto [rank, tag] = call->id;
  if (result.ok()) return SendResult(*call, *result);
  const absl::Status& why = result.status();
  if (absl::IsOutOfRange(why) && Connected() > config_.min_workers)
    RecordWhetherCounted(rank, call->round, false);
  if (absl::IsResourceExhausted(why)) metrics().CountRefusal(Refusal::kMemory);
  const std::string& fragment = call->round.fragment;
  Channel(rank).Refuse(
      tag, Failure(why.code(), base::Cat("rank ", rank, ": ",
                                         fragment.empty() ? "" : NameFragment(fragment) + ": ",
                                         why.message())));
}

void ElasticCalls::SendResult(const PendingCall& call, std::shared_ptr<const RoundOutput> output) {
  if (call.round.kind != kAllReduce) history_->RecordWeights();
  if (!output->warning.empty()) Warn(call.rank(), output->warning);
  if (!call.takes_ties && !output->ties.empty()) {
    auto untied = std::make_shared<RoundOutput>(*output);
    untied->ties.clear();
    output = std::move(untied);
  }
  SendWhole(output, *call.sink);
  FlushLater(call.rank());
}

ElasticCalls::Result ElasticCalls::ToResult(absl::StatusOr<RoundOutput> output) {
  if (!output.ok()) return output.status();
  return std::make_shared<const RoundOutput>(*std::move(output));
}

void ElasticCalls::RefuseTensors(const CallPtr& call, const absl::Status& why) {
  RecordRefusal(call->rank(), call->round, why);
  Answer(call, why);
}

void ElasticCalls::Discard(PendingCall& call) {
  call.contribution = {};
  call.displaced = false;
  call.upload = nullptr;
}

void ElasticCalls::StartUpload(const CallPtr& call, const HoldLimits& limits) {
  absl::StatusOr<HeldContribution> held = Hold(call->contribution, limits, in_memory_, context_);
  if (!held.ok()) return RefuseTensors(call, held.status());
  const MemberId member{call->rank(), members_[call->rank()].channel.get()};
  call->upload = std::make_shared<Upload>(*std::move(held), context_.pool,
                                          [weak = weak_from_this(), member, tag = call->id.second] {
                                            if (const std::shared_ptr<Job> job = weak.lock())
                                              job->ReportUpload(member, tag, absl::OkStatus());
                                          });
  FlushLater(call->rank());
  if (const std::optional<absl::Status> ended = call->upload->TakeArrived())
    EndUpload(call, *ended);
}

void ElasticCalls::ReportUpload(MemberId member, uint64_t tag, const absl::Status& status) {
  if (!status.ok()) return Job::ReportUpload(member, tag, status);
  CallPtr call;
  std::shared_ptr<Upload> upload;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = calls_.find({member.rank, tag});
    if (found == calls_.end() || !IsCurrent(member)) return;
    call = found->second;
    upload = call->upload;
  }
  const std::optional<absl::Status> ended =
      upload != nullptr ? upload->TakeArrived() : std::nullopt;
  if (!ended) return;
  const JobLock lock(*this);
  if (Unanswered(call) && call->upload == upload) EndUpload(call, *ended);
}

void ElasticCalls::OnUploadFailed(int rank, uint64_t tag, const absl::Status& why) {
  const auto found = calls_.find({rank, tag});
  if (found != calls_.end() && found->second->contribution.source != nullptr)
    RefuseTensors(CallPtr(found->second), why);
}

void ElasticCalls::EndUpload(const CallPtr& call, const absl::Status& status) {
  if (!status.ok()) return RefuseTensors(call, status);
  history_->RecordUpload(call->rank(), call->upload->bytes());
  HeldContribution whole = call->upload->Finish();
  whole.arrival = now();
  Discard(*call);
  OnUploaded(call, std::move(whole));
}

}  // namespace fanfold::server
