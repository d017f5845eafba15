#include "client/cpp/memory/region.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <system_error>

#include "base/units.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {

Region::Region(Kind kind, size_t size) {
  void* data = MAP_FAILED;
  if (kind == Kind::kPrivate) {
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  } else {
    memfd_ = base::Fd(memfd_create("fanfold", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (memfd_.valid() && ftruncate(memfd_.get(), size) == 0 &&
        fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
      data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_.get(), 0);
    }
  }
  if (data == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    Fail(Code::kResourceExhausted, "the client cannot map ", base::FormatBytes(size), ": ", reason);
  }
  madvise(data, size, MADV_HUGEPAGE);
  bytes_ = {static_cast<std::byte*>(data), size};
}

Region::~Region() {
  for (const Attachment& attachment : attachments_) {
    if (const auto socket = attachment.socket.lock()) socket->Release(attachment.token);
  }
  munmap(bytes_.data(), bytes_.size());
}

// By default Linux ignores MADV_HUGEPAGE on a memfd. It obeys MADV_COLLAPSE, from 6.1 on, through a
// mapping that is aligned and has a page in each extent.
void Region::UseHugePages() const {
  constexpr size_t kHugePage = size_t{2} << 20;
  constexpr int kMadvCollapse = 25;
  const size_t size = bytes_.size() / kHugePage * kHugePage;
  if (!memfd_.valid() || size == 0) return;
  void* room = mmap(nullptr, size + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return;
  char* start = static_cast<char*>(room) + -reinterpret_cast<uintptr_t>(room) % kHugePage;
  if (mmap(start, size, PROT_READ, MAP_SHARED | MAP_FIXED, memfd_.get(), 0) != MAP_FAILED) {
    for (size_t at = 0; at < size; at += kHugePage) madvise(start + at, 1, MADV_POPULATE_READ);
    madvise(start, size, kMadvCollapse);
  }
  munmap(room, size + kHugePage);
}

std::string Region::Token(const std::shared_ptr<RegionSocket>& socket) {
  const std::lock_guard lock(mutex_);
  for (const Attachment& attachment : attachments_) {
    if (attachment.socket.lock() == socket) return attachment.token;
  }
  std::erase_if(attachments_, [](const Attachment& a) { return a.socket.expired(); });
  attachments_.push_back({socket, socket->Attach(memfd_.get())});
  return attachments_.back().token;
}

}  // namespace fanfold::internal
