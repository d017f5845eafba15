#include "client/cli/connection.h"

#include <cstdlib>

#include "base/secrets.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

std::string Variable(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace

// FANFOLD_TLS_CERT and FANFOLD_TLS_KEY are the server's, which may share this environment.
Connection Connection::FromEnvironment() {
  return {.target = Variable("FANFOLD_TARGET", "127.0.0.1:50051"),
          .token_file = Variable("FANFOLD_TOKEN_FILE"),
          .client = {.name_space = Variable("FANFOLD_NAMESPACE"),
                     .tls_ca = Variable("FANFOLD_TLS_CA"),
                     .tls_cert = Variable("FANFOLD_TLS_CLIENT_CERT"),
                     .tls_key = Variable("FANFOLD_TLS_CLIENT_KEY"),
                     .tls_server_name = Variable("FANFOLD_TLS_SERVER_NAME")}};
}

ClientOptions Connection::Options() const {
  ClientOptions options = client;
  if (token_file.empty()) return options;
  const auto tokens = base::ReadTokens(token_file);
  internal::OrThrow(base::Annotate(tokens.status(), "--token-file"));
  options.token = tokens->front().token;
  return options;
}

}  // namespace fanfold::cli
