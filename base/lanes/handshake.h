// Opening a lane, at each end. lanes.proto gives the steps.

#ifndef FANFOLD_BASE_LANES_HANDSHAKE_H_
#define FANFOLD_BASE_LANES_HANDSHAKE_H_

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/lanes/lane_threads.h"
#include "base/lanes/tls_context.h"

namespace fanfold::lanes {

inline constexpr size_t kTicketBytes = 16;

// A connection whose handshake is done, for LaneGroup::Add. It closes with its last owner.
class LaneSocket;

struct LaneAddress {
  std::string host;  // A name or an IP address, without brackets.
  int port = 0;
  TlsContext tls;
  std::string tls_server_name;  // What the server's certificate must name.
};

// Connects and redeems the ticket. `done` is called once, on one of the threads, unless those are
// destroyed first.
void DialLane(LaneThreads& threads, const LaneAddress& address, const std::string& ticket,
              std::chrono::milliseconds timeout,
              std::function<void(absl::StatusOr<std::shared_ptr<LaneSocket>>)> done);

// Where the lane of a good ticket goes.
struct Admission {
  size_t thread = 0;  // As in LaneThreads::Loop.

  // Gets the socket before the client is told.
  std::function<void(std::shared_ptr<LaneSocket>)> take;
};

// What a server does with a new connection. Each is called on one of the threads.
struct Greeter {
  TlsContext tls;

  // A connection is dropped if it has sent nothing, or half a lane's handshake, after this time.
  std::chrono::milliseconds timeout;

  // Takes a connection that is not a lane, with nothing read from it.
  std::function<void(base::Fd)> on_other;

  // Returns nothing unless the ticket is good.
  std::function<std::optional<Admission>(const std::string& ticket)> on_ticket;
};

// Waits for the first bytes of a TCP connection, without blocking. `greeter` must outlive the
// threads.
void Greet(LaneThreads& threads, base::Fd connection, const Greeter& greeter);

}  // namespace fanfold::lanes

#endif  // FANFOLD_BASE_LANES_HANDSHAKE_H_
