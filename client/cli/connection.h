// How a tool reaches its servers, as flags and the environment give it.

#ifndef FANFOLD_CLIENT_CLI_CONNECTION_H_
#define FANFOLD_CLIENT_CLI_CONNECTION_H_

#include <string>

#include "fanfold/client.h"

namespace fanfold::cli {

struct Connection {
  static Connection FromEnvironment();

  // `client`, with the first token in `token_file`. Throws Error if that has none.
  ClientOptions Options() const;

  Client Connect() const { return Client(target, Options()); }

  std::string target;
  std::string token_file;
  ClientOptions client;
};

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_CONNECTION_H_
