// The socket over which a thread that waits for its run makes that run itself: see
// RegionRequest.open_calls in tensor.proto.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_CALL_SOCKET_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_CALL_SOCKET_H_

#include <memory>
#include <mutex>
#include <string>

#include "client/cpp/transport/region_socket.h"
#include "fanfold/v1/runtime.pb.h"
#include "proto/wire/spinner.h"

namespace fanfold::internal {

// Connects on first use, and serves one run at a time. Thread-safe.
class CallSocket {
 public:
  enum class Outcome { kNotSent, kAnswered, kLost };

  // It reaches the same server as `regions`.
  CallSocket(std::shared_ptr<RegionSocket> regions, std::string authorization)
      : regions_(std::move(regions)), authorization_(std::move(authorization)) {}

  // Sends a serialized StreamRequest, unless the socket is busy or unusable, and waits for `reply`.
  Outcome Exchange(const std::string& message, v1::Reply& reply);

  // Ends any wait. A reply that has arrived already is still read.
  void Close();

 private:
  void Connect();

  const std::shared_ptr<RegionSocket> regions_;
  const std::string authorization_;

  std::mutex busy_;                 // Held for an exchange. It guards the next two.
  std::unique_ptr<char[]> packet_;  // Null until the first exchange.
  wire::Spinner spinner_;

  std::mutex mutex_;  // Orders connecting against Close.
  base::Fd socket_;
  bool closed_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_CALL_SOCKET_H_
