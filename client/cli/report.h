// Printing a subcommand's result in the form that was asked for.

#ifndef FANFOLD_CLIENT_CLI_REPORT_H_
#define FANFOLD_CLIENT_CLI_REPORT_H_

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "client/cli/commands.h"

namespace fanfold::cli {

using Json = nlohmann::ordered_json;

// Prints `json` or `text`, as the command asks. Returns 0, the exit status of a success.
inline int Report(const Command& command, const Json& json, const std::string& text) {
  std::cout << (command.json ? json.dump() + "\n" : text);
  return 0;
}

// Prints a failure that does not stop the subcommand. Returns 1, the exit status of a failure.
inline int ReportError(const Error& error) {
  std::cerr << "fanfold: " << CodeName(error.code()) << ": " << error.what() << '\n';
  return 1;
}

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_REPORT_H_
