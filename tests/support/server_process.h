// A real fanfold-server from FANFOLD_BIN_DIR, for tests in C++.

#ifndef FANFOLD_TESTS_SUPPORT_SERVER_PROCESS_H_
#define FANFOLD_TESTS_SUPPORT_SERVER_PROCESS_H_

#include <sys/types.h>

#include <string>
#include <thread>
#include <vector>

#include "tests/support/scratch_folder.h"

namespace fanfold::test {

// Listens on a free loopback port and on a Unix socket. The server dies with the object, or with
// the thread that started it.
class ServerProcess {
 public:
  // Returns once the server is ready. Throws std::runtime_error, with its log, if it exits instead.
  explicit ServerProcess(std::vector<std::string> flags = {});
  ServerProcess(const ServerProcess&) = delete;
  ~ServerProcess();

  const std::string& tcp() const { return tcp_; }
  const std::string& unix_socket() const { return unix_socket_; }

  // Each returns once it has taken effect. A paused server accepts bytes and answers nothing.
  void Pause() const;
  void Resume() const;
  void Kill();

  // Sends SIGTERM, and waits for the server to drain and exit.
  void Stop();

  // Kills the server if it is running, and starts another at the same addresses.
  void Restart();

  // How many shared-memory regions the server has mapped.
  int MappedRegions() const;

 private:
  void Start();
  void End(int signal);

  std::vector<std::string> flags_;
  const ScratchFolder folder_;
  std::string tcp_ = "127.0.0.1:0";
  const std::string unix_socket_ = "unix:" + folder_.path() + "/server.sock";
  pid_t pid_ = 0;
  std::thread log_reader_;
};

}  // namespace fanfold::test

#endif  // FANFOLD_TESTS_SUPPORT_SERVER_PROCESS_H_
