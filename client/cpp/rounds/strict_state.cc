// Strict jobs: every round is striped over all servers, and any failure ends the job.

#include "client/cpp/rounds/job_member.h"

namespace fanfold::internal {
namespace {

class Strict final : public JobMember {
 public:
  Strict(std::shared_ptr<Dispatcher> dispatcher, v1::JoinRequest request, const JobOptions& options)
      : JobMember(std::move(dispatcher), std::move(request), options),
        retry_until_(DeadlineAfter(this->dispatcher().options().retry_window)) {}

 private:
  void Send(const std::shared_ptr<Round>& round) override {
    round->open_parts = links().size();
    for (const auto& link : links()) link->Send(round);
  }

  void OnPartDone(const ServerShard& part) override {
    if (part.error()) return Abort(*part.error());
    if (--part.round()->open_parts == 0) Finish(*part.round(), std::nullopt);
  }

  void GiveUp(Round& /*round*/, const Error& error) override { Abort(error); }

  // A rank that has all of its results may leave, and so end the job on one server, while another
  // server is still sending this rank those same results. Such a round goes on.
  void OnLost(const JobStream& link, const Error& error,
              const std::vector<std::shared_ptr<Round>>& cut_off) override {
    if (!link.joined() && error.code() == Code::kUnavailable &&
        Clock::now() + kRetryPause < retry_until_) {
      return Connect(link.server(), kRetryPause);
    }
    for (const auto& round : cut_off) round->doomed = true;
    Fail(error);
  }

  // For joining only.
  const Clock::time_point retry_until_;
};

}  // namespace

std::shared_ptr<JobMember> MakeStrict(std::shared_ptr<Dispatcher> dispatcher,
                                      v1::JoinRequest request, const JobOptions& options) {
  return std::make_shared<Strict>(std::move(dispatcher), std::move(request), options);
}

}  // namespace fanfold::internal
