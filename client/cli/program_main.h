// What `fanfold` and `fanfold-load` have in common: a default target, durations, and exit statuses.

#ifndef FANFOLD_CLIENT_CLI_PROGRAM_MAIN_H_
#define FANFOLD_CLIENT_CLI_PROGRAM_MAIN_H_

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/units.h"
#include "fanfold/error.h"
#include "proto/wire/transport.h"

namespace fanfold::cli {

inline constexpr char kTargetHelp[] =
    "HOST:PORT or unix:PATH; by default $FANFOLD_TARGET, or 127.0.0.1:50051";

inline std::string FromEnvironment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

inline std::string DefaultTarget() { return FromEnvironment("FANFOLD_TARGET", "127.0.0.1:50051"); }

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
