// Saying which file or value a message is about.

#ifndef FANFOLD_CLIENT_CLI_VALUES_CONTEXT_H_
#define FANFOLD_CLIENT_CLI_VALUES_CONTEXT_H_

#include <iostream>
#include <string>

#include "client/cpp/fail.h"

namespace fanfold::cli {

// Calls `body`, and puts "context: " before the message of an Error that it throws.
template <typename Body>
auto InContext(const std::string& context, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    internal::Fail(error.code(), context, ": ", error.what());
  }
}

// Prints a remark about a file, which is not an error.
inline void Note(const std::string& path, const std::string& note) {
  std::cerr << "fanfold: " << base::Quote(path) << ": " << note << '\n';
}

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_CONTEXT_H_
