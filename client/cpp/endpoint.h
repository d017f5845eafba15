// One target: its channel, the links over that, and unary calls to it.

#ifndef FANFOLD_CLIENT_CPP_ENDPOINT_H_
#define FANFOLD_CLIENT_CPP_ENDPOINT_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/peer.h"
#include "client/cpp/stream.h"

namespace fanfold::internal {

// Thread-safe.
class Endpoint {
 public:
  // Throws Error as Peer does. `options` must outlive the endpoint.
  Endpoint(const std::string& target, const ClientOptions& options)
      : peer_(target, options), options_(options) {}

  const std::string& target() const { return peer_.target(); }
  bool shares_memory() const { return options_.shared_memory && !peer_.path().empty(); }

  // The current stream, or a new one if that is spent. Throws Error once closed.
  std::shared_ptr<Stream> OpenStream(const Stream::Host& host);

  // Starts a link to this target. Throws Error once closed.
  void Open(const std::shared_ptr<Link>& link);

  // When a stream last failed; the epoch if none has.
  Clock::time_point failed_at();

  // Returns the serialized response of a unary method, or throws Error.
  std::string Ask(const std::string& method, const std::string& request,
                  Clock::time_point deadline);

  // Returns once every link has ended.
  void Close();

 private:
  // These need the lock.
  const std::shared_ptr<grpc::Channel>& Channel();
  void Start(const std::shared_ptr<Link>& link);

  const Peer peer_;
  const ClientOptions& options_;

  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<RegionSocket> regions_;
  std::shared_ptr<Stream> stream_;
  std::vector<std::weak_ptr<Link>> links_;
  Clock::time_point failed_at_;
  bool closed_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_ENDPOINT_H_
