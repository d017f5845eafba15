// Elastic jobs: one server, calls that fail alone, and joining again when the server is lost.

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "client/cpp/fail.h"
#include "client/cpp/rounds/job_member.h"

namespace fanfold::internal {
namespace {

// A whole job's workers dial a restarting server at this pace.
constexpr auto kRejoinPause = std::chrono::milliseconds(200);

// JoinResponse.features.
constexpr std::array kElasticFeatures = {"exactly_once",   "finite_steps",  "average",
                                         "master_weights", "narrow_deltas", "job_warnings"};

class Elastic final : public JobMember {
 public:
  Elastic(std::shared_ptr<Dispatcher> dispatcher, v1::JoinRequest request,
          const JobOptions& options)
      : JobMember(std::move(dispatcher), std::move(request), options),
        retry_until_(DeadlineAfter(options.timeout)) {}

 private:
  void Send(const std::shared_ptr<Round>& round) override {
    if (std::exchange(dormant_, false)) Connect(0);
    JobStream* link = links()[0].get();
    if (link == nullptr || !link->joined()) return;
    if (!round->header.average().empty() && missing_features_.contains("average")) {
      return Finish(*round, Error(Code::kUnimplemented, Lacks("the feature average")));
    }
    // The deltas belong to weights that a restarted server may have lost.
    const bool step = round->header.kind() == v1::Contribution::KIND_STEP;
    link->Send(round, step && weights_epoch_ != epoch());
  }

  void SendAgain(const std::shared_ptr<Round>& round) {
    try {
      Send(round);
    } catch (const Error& error) {
      Finish(*round, error);
    }
  }

  std::string Lacks(const std::string& features) {
    return base::Cat("the server at ", request().servers(0),
                     " is older than this client, and lacks ", features);
  }

  // The server knows which of the open calls have counted, so all of them are sent again.
  void OnJoined(const JobStream& link, const v1::JoinResponse& response) override {
    missing_features_ = {kElasticFeatures.begin(), kElasticFeatures.end()};
    for (const std::string& feature : response.features()) missing_features_.erase(feature);
    if (!admitted()) weights_epoch_ = response.epoch();
    if (!admitted() && !missing_features_.empty()) {
      OnWarning(Lacks("the features " + absl::StrJoin(missing_features_, ", ")));
    }
    const bool may_count_twice = missing_features_.contains("exactly_once") &&
                                 response.epoch() == epoch() && response.rank() != rank();
    request().set_rank(response.rank());
    request().set_rejoin(true);
    JobMember::OnJoined(link, response);
    for (const auto& round : std::deque(open_rounds())) {
      if (round->doomed) continue;
      const v1::Contribution::Kind kind = round->header.kind();
      if (may_count_twice &&
          (kind == v1::Contribution::KIND_ALL_REDUCE || kind == v1::Contribution::KIND_STEP)) {
        Finish(
            *round,
            Error(Code::kAborted,
                  "another worker took this one's rank, under which the call may have counted; " +
                      Lacks("the feature exactly_once")));
      } else {
        SendAgain(round);
      }
    }
  }

  void OnPartDone(const ServerShard& part) override {
    Round& round = *part.round();
    if (part.error()) {
      // A draining server ends the link next, and the round goes to its successor.
      if (part.error()->code() != Code::kUnavailable) FinishWith(round, *part.error());
      return;
    }
    const v1::Contribution::Kind kind = round.header.kind();
    if (kind == v1::Contribution::KIND_LATEST || kind == v1::Contribution::KIND_STEP) {
      weights_epoch_ = epoch();
    }
    if (part.probe()) {
      if (round.call->result.step == round.header.key()) return SendAgain(part.round());
      round.call->result.contributors.clear();
    }
    Finish(round, std::nullopt);
  }

  // The protocol cannot take back one contribution, so the link goes, and the others are sent
  // again.
  void GiveUp(Round& round, const Error& error) override {
    if (JobStream* link = links()[0].get()) {
      link->DropParts();
      link->CancelCall();
    }
    FinishWith(round, error);
  }

  // A proxy that cuts every attempt would otherwise show only as a timeout.
  void FinishWith(Round& round, const Error& error) {
    if (round.last_loss.empty()) return Finish(round, error);
    Finish(round, Error(error.code(),
                        base::Cat(error.what(), "; the call had been cut off: ", round.last_loss)));
  }

  void OnLost(const JobStream& link, const Error& error,
              const std::vector<std::shared_ptr<Round>>& cut_off) override {
    const bool rank_taken =
        !link.joined() && request().rejoin() && error.code() == Code::kFailedPrecondition;
    if (rank_taken && !options().rank) {
      request().clear_rank();
      request().set_rejoin(false);
      return Connect(0);
    }
    if (error.code() != Code::kUnavailable) return Abort(error);
    for (const auto& round : cut_off) round->last_loss = error.what();
    if (link.joined()) {
      retry_until_ = DeadlineAfter(options().timeout);
      return Connect(0);
    }
    const Clock::time_point now = Clock::now();
    for (const auto& round : std::deque(open_rounds())) {
      if (round->deadline <= now) Finish(*round, error);
    }
    if (now < retry_until_ || !open_rounds().empty()) return Connect(0, kRejoinPause);
    if (!admitted()) return Abort(error);
    dormant_ = true;
  }

  std::set<std::string> missing_features_;
  Clock::time_point retry_until_;
  // The worker has stopped dialling, until its next call.
  bool dormant_ = false;
  // The epoch in which the caller last got the job's weights.
  uint64_t weights_epoch_ = 0;
};

}  // namespace

std::shared_ptr<JobMember> MakeElastic(std::shared_ptr<Dispatcher> dispatcher,
                                       v1::JoinRequest request, const JobOptions& options) {
  return std::make_shared<Elastic>(std::move(dispatcher), std::move(request), options);
}

}  // namespace fanfold::internal
