// Deferring the signals that end a program.

#ifndef FANFOLD_CLIENT_CLI_SIGNALS_H_
#define FANFOLD_CLIENT_CLI_SIGNALS_H_

#include <array>
#include <csignal>
#include <cstddef>

namespace fanfold::cli {

// While a SignalDeferral exists, such a signal is only recorded, on whichever thread it arrives.
// The destructor raises it again.
class SignalDeferral {
 public:
  SignalDeferral() {
    for (size_t i = 0; i < kSignals.size(); ++i) {
      before_[i] = std::signal(kSignals[i], [](int number) { noted_ = number; });
    }
  }
  SignalDeferral(const SignalDeferral&) = delete;
  ~SignalDeferral() {
    for (size_t i = 0; i < kSignals.size(); ++i) std::signal(kSignals[i], before_[i]);
    if (noted_ != 0) std::raise(noted_);
  }

 private:
  static constexpr std::array kSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
  static inline volatile std::sig_atomic_t noted_ = 0;
  std::array<void (*)(int), kSignals.size()> before_;
};

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_SIGNALS_H_
