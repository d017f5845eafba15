// The socket over which memory is shared with a server: see RegionRequest in tensor.proto.

#ifndef FANFOLD_CLIENT_CPP_TRANSPORT_REGION_SOCKET_H_
#define FANFOLD_CLIENT_CPP_TRANSPORT_REGION_SOCKET_H_

#include <chrono>
#include <mutex>
#include <string>

#include "base/fd.h"

namespace fanfold::v1 {
class RegionRequest;
class RegionResponse;
}  // namespace fanfold::v1

namespace fanfold::internal {

// Connects on first use, and is not used again once that or an exchange has failed. The server
// drops all regions when the socket closes. Thread-safe.
class RegionSocket {
 public:
  // `timeout` bounds each wait for the server.
  RegionSocket(std::string path, std::chrono::milliseconds timeout)
      : path_(std::move(path)), timeout_(timeout) {}

  // A socket to the same server.
  RegionSocket Another() const { return {path_, timeout_}; }

  // Returns the token of the new region, or throws Error.
  std::string Attach(int memfd);

  // As Attach, for the memory of a ShmPipe. The socket then carries only the pipe's signals, so the
  // pipe takes it with TakeSocket.
  std::string AttachPipe(int memfd);

  // Makes this a call socket, for a CallSocket to take with TakeSocket, or throws Error.
  void OpenCalls(const std::string& authorization);

  // Gives up the connected socket, with its timeouts turned off.
  base::Fd TakeSocket();

  void Release(const std::string& token);

  // Whether an exchange has failed, or the server has closed its end.
  bool Broken();

 private:
  bool Connect();
  bool SetTimeouts(std::chrono::milliseconds timeout);
  std::string RequestToken(const v1::RegionRequest& request, int memfd);
  bool RoundTrip(const v1::RegionRequest& request, int memfd, v1::RegionResponse& response);

  const std::string path_;
  const std::chrono::milliseconds timeout_;

  std::mutex mutex_;
  base::Fd socket_;
  std::string failure_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TRANSPORT_REGION_SOCKET_H_
