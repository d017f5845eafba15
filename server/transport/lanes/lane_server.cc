#include "server/transport/lanes/lane_server.h"

#include "base/status.h"
#include "server/security/random_token.h"

namespace fanfold::server {
namespace {

constexpr std::chrono::seconds kTicketLife{10};
constexpr std::chrono::seconds kGreetingTimeout{5};

}  // namespace

LaneServer::LaneServer(const Settings& settings, Metrics& metrics,
                       std::function<void(base::Fd)> serve_grpc)
    : settings_(settings),
      metrics_(metrics),
      greeter_{settings.tls, kGreetingTimeout, std::move(serve_grpc),
               std::bind_front(&LaneServer::Redeem, this)},
      threads_(settings.threads) {}

absl::StatusOr<std::string> LaneServer::IssueTicket(size_t thread, OnRedeemed on_redeemed) {
  FANFOLD_ASSIGN_OR_RETURN(std::string ticket, RandomToken(lanes::kTicketBytes));
  const absl::MutexLock lock(&mutex_);
  tickets_[ticket] = {Clock::now() + kTicketLife, thread, std::move(on_redeemed)};
  return ticket;
}

void LaneServer::RevokeTicket(const std::string& ticket) {
  const absl::MutexLock lock(&mutex_);
  tickets_.erase(ticket);
}

std::optional<lanes::Admission> LaneServer::Redeem(const std::string& ticket) {
  absl::ReleasableMutexLock lock(&mutex_);
  const auto found = tickets_.extract(ticket);
  lock.Release();
  if (found.empty() || found.mapped().expiry < Clock::now()) {
    metrics_.CountRefusal(Refusal::kTicket);
    return std::nullopt;
  }
  return lanes::Admission{found.mapped().thread,
                          std::bind_front(found.mapped().on_redeemed, ticket)};
}

}  // namespace fanfold::server
