// Functions that the command-line tools need, and that are not part of the library's API.

#ifndef FANFOLD_CLIENT_CPP_API_TARGETS_H_
#define FANFOLD_CLIENT_CPP_API_TARGETS_H_

#include <string>
#include <vector>

#include "fanfold/client.h"

namespace fanfold::internal {

// Splits a comma-separated list, and strips white space. Throws Error if the list is empty.
std::vector<std::string> SplitTargets(const std::string& targets);

struct ClientWithoutInfo {
  // A client for Health, Jobs and Abort. An ordinary client begins by asking for Info, which needs
  // a token, and which a draining server refuses.
  static Client Connect(const std::string& targets, ClientOptions options);
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_API_TARGETS_H_
