// What `fanfold` and `fanfold-load` have in common: connection flags, durations, and exit statuses.

#ifndef FANFOLD_CLIENT_CLI_PROGRAM_MAIN_H_
#define FANFOLD_CLIENT_CLI_PROGRAM_MAIN_H_

#include <openssl/crypto.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/units.h"
#include "client/cli/connection.h"
#include "proto/wire/transport.h"

namespace fanfold::cli {

inline void AddConnectionFlags(CLI::App& app, Connection& connection) {
  const auto add = [&](const char* flag, std::string& value, const char* type, const char* help) {
    app.add_option(flag, value, help)->type_name(type)->group("Connection");
  };
  ClientOptions& client = connection.client;
  add("--target", connection.target, "LIST",
      "HOST:PORT, grpcs://HOST:PORT or unix:PATH; by default $FANFOLD_TARGET, or 127.0.0.1:50051");
  add("--token-file", connection.token_file, "FILE",
      "Send its first token; by default $FANFOLD_TOKEN_FILE");
  add("--tls-ca", client.tls_ca, "FILE",
      "Use TLS, and trust these CAs; by default $FANFOLD_TLS_CA");
  add("--tls-client-cert,--tls-cert", client.tls_cert, "FILE",
      "For mutual TLS; by default $FANFOLD_TLS_CLIENT_CERT");
  add("--tls-client-key,--tls-key", client.tls_key, "FILE",
      "Its key; by default $FANFOLD_TLS_CLIENT_KEY");
  add("--tls-server-name", client.tls_server_name, "NAME",
      "In the server's certificate; by default $FANFOLD_TLS_SERVER_NAME, or the target's host");
}

// `Duration` is std::chrono::nanoseconds, or an optional one.
template <typename Duration>
void AddDuration(CLI::App& app, const std::string& flag, Duration& duration,
                 const std::string& help) {
  const auto parse = [flag, &duration](const std::string& text) {
    const auto parsed = base::ParseDuration(text);
    if (!parsed.ok()) throw CLI::ValidationError(flag, std::string{parsed.status().message()});
    duration = absl::ToChronoNanoseconds(*parsed);
  };
  app.add_option_function<std::string>(flag, parse, help)->type_name("DURATION");
}

// Parses the flags and runs `body`. Returns its status, or 1 for a failure, or 2 for bad flags.
template <typename Body>
int RunProgram(CLI::App& app, int argc, char** argv, Body body) {
  // gRPC's threads may still use OpenSSL while the process exits, so it must not clean up then.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  wire::KeepAllocatorWarm();
  // Debian builds Abseil with this debugging aid on, which slows each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  try {
    app.set_version_flag("--version", FANFOLD_VERSION);
    app.parse(argc, argv);
    const int status = body();
    if (std::cout.flush()) return status;
    std::cerr << app.get_name() << ": cannot write to standard output\n";
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const Error& error) {
    std::cerr << app.get_name() << ": " << CodeName(error.code()) << ": " << error.what() << '\n';
  } catch (const std::exception& error) {
    std::cerr << app.get_name() << ": " << error.what() << '\n';
  }
  return 1;
}

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_PROGRAM_MAIN_H_
