#include "tests/support/server_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <stdexcept>

namespace fanfold::test {
namespace {

std::optional<std::string> ReadLine(int fd) {
  std::string line;
  for (char next = 0; read(fd, &next, 1) == 1; line += next) {
    if (next == '\n') return line;
  }
  return std::nullopt;
}

// The developer's own Fanfold settings are left out of its environment.
pid_t Spawn(std::vector<std::string> words, int log) {
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("FANFOLD_")) environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw std::runtime_error("cannot fork");
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(log, STDERR_FILENO);
  execve(argv[0], argv.data(), environment.data());
  _exit(127);
}

}  // namespace

ServerProcess::ServerProcess(std::vector<std::string> flags) : flags_(std::move(flags)) { Start(); }

ServerProcess::~ServerProcess() { Kill(); }

void ServerProcess::Start() {
  const char* bin = std::getenv("FANFOLD_BIN_DIR");
  const std::string program = std::string(bin != nullptr ? bin : "build/bin") + "/fanfold-server";
  std::vector<std::string> words = {program, "--listen=" + tcp_, "--listen=" + unix_socket_,
                                    "--metrics-listen=off"};
  words.insert(words.end(), flags_.begin(), flags_.end());
  std::array<int, 2> pipe_ends;
  if (pipe2(pipe_ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  pid_ = Spawn(words, pipe_ends[1]);
  close(pipe_ends[1]);

  constexpr std::string_view kListening = "listening on ";
  std::string log;
  std::optional<std::string> line;
  while ((line = ReadLine(pipe_ends[0])) && line->find(" ready") == std::string::npos) {
    log += *line + "\n";
    const size_t found = line->find(std::string(kListening) + "127.0.0.1:");
    if (found != std::string::npos) tcp_ = line->substr(found + kListening.size());
  }
  // A full pipe would block the server.
  log_reader_ = std::thread([fd = pipe_ends[0]] {
    while (ReadLine(fd)) {
    }
    close(fd);
  });
  if (line) return;
  Kill();
  throw std::runtime_error(program + " did not start:\n" + log);
}

void ServerProcess::Pause() const {
  kill(pid_, SIGSTOP);
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(pid_, &status, WUNTRACED)) != pid_ || !WIFSTOPPED(status))
    throw std::runtime_error("the server did not pause");
}

void ServerProcess::Resume() const { kill(pid_, SIGCONT); }

void ServerProcess::Kill() { End(SIGKILL); }

void ServerProcess::Stop() { End(SIGTERM); }

void ServerProcess::End(int signal) {
  if (pid_ == 0) return;
  kill(pid_, signal);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
  log_reader_.join();
}

void ServerProcess::Restart() {
  Kill();
  Start();
}

int ServerProcess::MappedRegions() const {
  std::ifstream maps("/proc/" + std::to_string(pid_) + "/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:") != std::string::npos) ++count;
  }
  return count;
}

}  // namespace fanfold::test
