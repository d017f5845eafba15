// One target: its channel, its current stream, and unary calls to it.

#ifndef FANFOLD_CLIENT_CPP_ENDPOINT_H_
#define FANFOLD_CLIENT_CPP_ENDPOINT_H_

#include <memory>
#include <mutex>
#include <string>

#include "client/cpp/stream.h"

namespace fanfold::internal {

// Thread-safe.
class Endpoint {
 public:
  // Throws Error if `target` is not an address. `options` must outlive the endpoint.
  Endpoint(std::string target, const ClientOptions& options);

  bool shares_memory() const { return !region_path_.empty(); }

  // The current stream, or a new one if that has ended. Throws Error once closed.
  std::shared_ptr<Stream> OpenStream(const Stream::Host& host);

  // When a stream last failed; the epoch if none has.
  Clock::time_point failed_at();

  // Returns the serialized response of a unary method, or throws Error.
  std::string Ask(const std::string& method, const std::string& request,
                  Clock::time_point deadline);

  void Close();

 private:
  const std::shared_ptr<grpc::Channel>& Channel();

  const std::string target_;
  const ClientOptions& options_;
  std::string region_path_;

  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<Stream> stream_;
  Clock::time_point failed_at_;
  bool closed_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ENDPOINT_H_
