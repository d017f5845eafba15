// The server's settings, from flags and FANFOLD_* environment variables.

#ifndef FANFOLD_SERVER_OPTIONS_H_
#define FANFOLD_SERVER_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"

namespace fanfold::server {

struct Options {
  bool self_test = false;
  std::vector<std::string> listen;
  std::optional<std::string> metrics_listen;
  std::string device;
  int threads = 0;
  int64_t memory_limit = 0;
  int64_t device_memory_limit = 0;  // 0 lets the device choose.
  int max_batch_size = 0;
  absl::Duration max_batch_delay;
  int max_queue_size = 0;
  std::optional<std::string> state_dir;
  absl::Duration checkpoint_interval = absl::InfiniteDuration();
  int keep_checkpoints = 0;  // 0 if the flag was not given.
  std::string spill_dir;     // Empty if the flag was not given.
  absl::Duration drain_timeout;
  absl::Duration keepalive;
  bool lanes = true;
  std::string tls_cert, tls_key, tls_client_ca, token_file;  // Paths, or empty.
  int socket_mode = 0;
  bool json_log = false;
};

// Returns the options, or the exit status if help or an error has been printed.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_OPTIONS_H_
