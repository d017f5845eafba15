// The server's lane threads, and the tickets by which a connection becomes a stream's lane.

#ifndef FANFOLD_SERVER_TRANSPORT_LANES_LANE_SERVER_H_
#define FANFOLD_SERVER_TRANSPORT_LANES_LANE_SERVER_H_

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "base/lanes/handshake.h"
#include "server/metrics/metrics.h"

namespace fanfold::server {

enum class StreamKind : uint8_t { kCalls, kStrictWorker, kElasticWorker };

// Thread-safe. Every StreamLanes must be closed before it is destroyed.
class LaneServer {
 public:
  struct Settings {
    int threads = 1;
    lanes::TlsContext tls;
    std::chrono::microseconds keepalive{};
  };

  // `serve_grpc` takes the connections that are not lanes.
  LaneServer(const Settings& settings, Metrics& metrics, std::function<void(base::Fd)> serve_grpc);

  // Takes every new TCP connection, and does not block.
  void Accept(base::Fd connection) { lanes::Greet(threads_, std::move(connection), greeter_); }

  // Gives the ticket's connection to `on_redeemed`, at most once and on a lane's thread. The lane
  // will run on `thread`, as LaneThreads numbers them.
  using OnRedeemed = std::function<void(const std::string&, std::shared_ptr<lanes::LaneSocket>)>;
  absl::StatusOr<std::string> IssueTicket(size_t thread, OnRedeemed on_redeemed);
  void RevokeTicket(const std::string& ticket);

  // The thread for a new stream's first lane. Each kind of stream takes the threads in turn, since
  // a client's busy stream and its idle one often open one after the other.
  size_t NextThread(StreamKind kind) { return next_threads_[kind == StreamKind::kCalls ? 0 : 1]++; }

  const Settings& settings() const { return settings_; }
  Metrics& metrics() const { return metrics_; }

 private:
  struct Ticket {
    Clock::time_point expiry;
    size_t thread;
    OnRedeemed on_redeemed;
  };

  std::optional<lanes::Admission> Redeem(const std::string& ticket);

  const Settings settings_;
  Metrics& metrics_;
  std::array<std::atomic<size_t>, 2> next_threads_{};
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
  const lanes::Greeter greeter_;
  lanes::LaneThreads threads_;  // Last, since its threads use the rest.
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_TRANSPORT_LANES_LANE_SERVER_H_
