// What the tools do with their targets without a Client.

#ifndef FANFOLD_CLIENT_CPP_TARGETS_H_
#define FANFOLD_CLIENT_CPP_TARGETS_H_

#include <string>
#include <vector>

#include "fanfold/client.h"

namespace fanfold::internal {

// A comma-separated list, without its white space. Throws Error if it is empty.
std::vector<std::string> SplitTargets(const std::string& targets);

// As Client::Health. A Client asks for Info first, which needs a token.
bool CheckHealth(const std::string& target, const ClientOptions& client, const CallOptions& call);

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_TARGETS_H_
