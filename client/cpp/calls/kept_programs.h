// The programs that the server keeps for one stream, so that they need not be sent again.

#ifndef FANFOLD_CLIENT_CPP_CALLS_KEPT_PROGRAMS_H_
#define FANFOLD_CLIENT_CPP_CALLS_KEPT_PROGRAMS_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "client/cpp/calls/graph.h"
#include "fanfold/v1/runtime.pb.h"

namespace fanfold::internal {

// Thread-safe. A token is given up only when its graph's identity is gone, and so no call that is
// yet to be sent can hold it.
class KeptPrograms {
 public:
  // Returns the graph's token, or an empty one. It adds any tokens that are of no more use to
  // `message`, for the server to forget.
  std::string Find(const Graph& graph, v1::StreamRequest& message);

  // Takes RunResponse.kept_program.
  void Add(const Graph& graph, const std::string& token);

 private:
  std::mutex mutex_;
  // Calls that were sent together each bring a token. The first one is used.
  std::multimap<std::weak_ptr<const void>, std::string, std::owner_less<>> tokens_;
  size_t misses_ = 0;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_CALLS_KEPT_PROGRAMS_H_
