// Ownership of a file descriptor.

#ifndef FANFOLD_BASE_FD_H_
#define FANFOLD_BASE_FD_H_

#include <unistd.h>

#include <utility>

namespace fanfold::base {

class Fd {
 public:
  Fd() = default;
  // Takes ownership of a system call's result. -1 makes an invalid Fd.
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (valid()) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

  // Gives up ownership, and returns the descriptor.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

}  // namespace fanfold::base

#endif  // FANFOLD_BASE_FD_H_
