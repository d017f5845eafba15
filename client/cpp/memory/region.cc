#include "client/cpp/memory/region.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <system_error>

#include "base/huge_pages.h"
#include "base/units.h"
#include "client/cpp/fail.h"

namespace fanfold::internal {

Region::Region(Kind kind, size_t size) {
  std::byte* data = nullptr;
  if (kind == Kind::kPrivate) {
    data = base::MapForHugePages(size);
  } else {
    memfd_ = base::Fd(memfd_create("fanfold", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (memfd_.valid() && ftruncate(memfd_.get(), size) == 0 &&
        fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
      data = base::MapForHugePages(size, memfd_.get());
    }
  }
  if (data == nullptr) {
    const std::string reason = std::generic_category().message(errno);
    Fail(Code::kResourceExhausted, "the client cannot map ", base::FormatBytes(size), ": ", reason);
  }
  bytes_ = {data, size};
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
  constexpr int kMadvCollapse = 25;
  const size_t size = bytes_.size() / base::kHugePageBytes * base::kHugePageBytes;
  if (!memfd_.valid() || size == 0) return;
  for (size_t at = 0; at < size; at += base::kHugePageBytes)
    madvise(bytes_.data() + at, 1, MADV_POPULATE_READ);
  madvise(bytes_.data(), size, kMadvCollapse);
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
