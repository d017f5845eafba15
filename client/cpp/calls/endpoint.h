// One target: its channel, and the streams and unary calls over that channel.

#ifndef FANFOLD_CLIENT_CPP_CALLS_ENDPOINT_H_
#define FANFOLD_CLIENT_CPP_CALLS_ENDPOINT_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/calls/call_stream.h"
#include "client/cpp/transport/channel_factory.h"

namespace fanfold::internal {

// Thread-safe.
class Endpoint {
 public:
  // Throws Error as ChannelFactory does. `options` must outlive the endpoint.
  Endpoint(const std::string& target, const ClientOptions& options)
      : factory_(target, options), options_(options) {}

  const std::string& target() const { return factory_.target(); }
  bool shares_memory() const { return options_.shared_memory && !factory_.path().empty(); }

  // Returns the current stream, or a new one if that has failed. Throws Error once the endpoint is
  // closed.
  std::shared_ptr<CallStream> OpenStream(const CallStream::Shared& shared);

  // Starts a streaming call to this target. Throws Error once the endpoint is closed.
  void Open(const std::shared_ptr<BidiCall>& bidi_call);

  // When a stream last failed. Zero if none has.
  Clock::time_point failed_at();

  // Returns the serialized response of a unary method, or throws Error.
  std::string CallUnary(const std::string& method, const std::string& request,
                        Clock::time_point deadline);

  // Cancels every streaming call, and returns once they have ended.
  void Close();

 private:
  // These three require mutex_.
  const std::shared_ptr<RegionSocket>& Regions();
  const std::shared_ptr<grpc::Channel>& Channel();
  void Start(const std::shared_ptr<BidiCall>& bidi_call);

  const ChannelFactory factory_;
  const ClientOptions& options_;

  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<RegionSocket> regions_;
  std::shared_ptr<CallStream> stream_;
  std::vector<std::weak_ptr<BidiCall>> bidi_calls_;
  Clock::time_point failed_at_;
  bool closed_ = false;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_ENDPOINT_H_
