// Reading tokens off the front of a text. Each method skips white space first.

#ifndef FANFOLD_CLIENT_CLI_VALUES_SCANNER_H_
#define FANFOLD_CLIENT_CLI_VALUES_SCANNER_H_

#include <algorithm>
#include <string_view>

namespace fanfold::cli {

class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  std::string_view Rest() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_;
  }

  // Takes `token` if it comes next.
  bool Take(std::string_view token) {
    if (!Rest().starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  // Takes everything up to the first of `stops`, or to the end.
  std::string_view TakeUntil(std::string_view stops) {
    const std::string_view taken = Rest().substr(0, Rest().find_first_of(stops));
    rest_.remove_prefix(taken.size());
    return taken;
  }

 private:
  std::string_view rest_;
};

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_SCANNER_H_
