// A memory mapping for large tensors. A shared region is a memfd that a server can map too.

#ifndef FANFOLD_CLIENT_CPP_MEMORY_REGION_H_
#define FANFOLD_CLIENT_CPP_MEMORY_REGION_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"
#include "client/cpp/transport/region_socket.h"

namespace fanfold::internal {

// Thread-safe.
class Region {
 public:
  enum class Kind { kPrivate, kShared };

  // The memory starts as zeros. Throws Error if the system refuses it.
  Region(Kind kind, size_t size);
  ~Region();

  std::span<std::byte> bytes() const { return bytes_; }

  // Negative for a private region.
  int memfd() const { return memfd_.get(); }

  // Allocates a shared region's pages at once, as huge pages if the kernel has them.
  void UseHugePages() const;

  // Returns the token by which the server behind `socket` knows this shared region, and attaches
  // the region on first use. Throws Error if the server refuses.
  std::string Token(const std::shared_ptr<RegionSocket>& socket);

  // Keeps the region from being used again, because a server may still be writing to it.
  void Retire() { retired_ = true; }
  bool retired() const { return retired_; }

 private:
  struct Attachment {
    std::weak_ptr<RegionSocket> socket;
    std::string token;
  };

  base::Fd memfd_;
  std::span<std::byte> bytes_;
  std::atomic<bool> retired_ = false;
  std::mutex mutex_;
  std::vector<Attachment> attachments_;
};

}  // namespace fanfold::internal

#endif  // FANFOLD_CLIENT_CPP_MEMORY_REGION_H_
