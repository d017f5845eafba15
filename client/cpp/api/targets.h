// What the tools need of the library beyond its API.

#ifndef FANFOLD_CLIENT_CPP_API_TARGETS_H_
#define FANFOLD_CLIENT_CPP_API_TARGETS_H_

#include <string>
#include <vector>

#include "fanfold/client.h"

namespace fanfold::internal {

// A comma-separated list, without its white space. Throws Error if it is empty.
std::vector<std::string> SplitTargets(const std::string& targets);

struct ClientWithoutInfo {
  // A client for Health, Jobs and Abort. An ordinary one begins by asking for Info, which needs a
  // token, and which a draining server refuses.
  static Client Connect(const std::string& targets, ClientOptions options);
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_API_TARGETS_H_
