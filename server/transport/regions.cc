#include "server/transport/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/huge_pages.h"
#include "base/status.h"
#include "base/stripes.h"
#include "server/security/random_token.h"

namespace fanfold::server {

struct Regions::Mapping {
  ~Mapping() {
    if (start != nullptr) munmap(start, bytes);
  }

  kernels::BufferPool::Reservation reservation;
  std::byte* start = nullptr;
  uint64_t bytes = 0;
};

absl::StatusOr<std::string> Regions::Attach(int fd) {
  // Each region is a mapping, and the kernel allows a process about 65,000.
  constexpr int64_t kMostRegions = 16384;
  if (count() >= kMostRegions)
    return absl::ResourceExhaustedError(
        base::Cat("the server has its limit of ", kMostRegions, " regions"));

  // The seal is checked first, so that the size cannot drop after it is read. A huge page can be
  // missing when it is touched.
  const int seals = fcntl(fd, F_GET_SEALS);
  struct stat file {};
  struct statfs system {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &file) != 0 ||
      fstatfs(fd, &system) != 0 || system.f_type != TMPFS_MAGIC) {
    return base::Invalid("a region must be a memfd of ordinary pages that carries F_SEAL_SHRINK");
  }
  if (file.st_size == 0) return base::Invalid("a region cannot be empty");

  const auto mapping = std::make_shared<Mapping>();
  mapping->bytes = file.st_size;
  absl::StatusOr<kernels::BufferPool::Reservation> reservation = pool_.Reserve(file.st_size);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(reservation.status(), "the region"));
  mapping->reservation = *std::move(reservation);
  mapping->start = base::MapForHugePages(mapping->bytes, fd);
  if (mapping->start == nullptr)
    return base::Invalid("the region cannot be mapped for writing: ",
                         std::generic_category().message(errno));

  FANFOLD_ASSIGN_OR_RETURN(std::string token, RandomToken(16));
  absl::MutexLock lock(&mutex_);
  mappings_[token] = mapping;
  return token;
}

absl::StatusOr<std::string> Regions::AttachPipe(int fd, std::function<void()> signal) {
  FANFOLD_ASSIGN_OR_RETURN(std::string token, Attach(fd));
  absl::MutexLock lock(&mutex_);
  const std::shared_ptr<Mapping> mapping = mappings_.at(token);
  const uint64_t slots = mapping->bytes / base::kStripeBytes;
  if (mapping->bytes % base::kStripeBytes != 0 || slots > ShmPipe::kMaxSlots) {
    mappings_.erase(token);
    return base::Invalid("a ring must be 1 to ", ShmPipe::kMaxSlots, " whole MiB, not ",
                         mapping->bytes, " bytes");
  }
  pipes_[token] =
      std::make_shared<ShmPipe>(kernels::Buffer(mapping, mapping->start), slots, std::move(signal));
  return token;
}

void Regions::Release(const std::string& token) {
  decltype(mappings_)::node_type released;  // Unmapped after the lock is released.
  absl::MutexLock lock(&mutex_);
  released = mappings_.extract(token);
  pipes_.erase(token);
}

absl::StatusOr<kernels::Buffer> Regions::Find(const std::string& token, uint64_t offset,
                                              uint64_t length) const {
  absl::MutexLock lock(&mutex_);
  const auto found = mappings_.find(token);
  if (found == mappings_.end())
    return absl::NotFoundError(
        "unknown shared-memory region: it was released, or never registered");
  const std::shared_ptr<Mapping>& mapping = found->second;
  if (offset > mapping->bytes || length > mapping->bytes - offset) {
    return base::Invalid("the range of ", length, " bytes at offset ", offset,
                         " lies outside its region of ", mapping->bytes, " bytes");
  }
  return kernels::Buffer(mapping, mapping->start + offset);
}

absl::StatusOr<std::shared_ptr<ShmPipe>> Regions::FindPipe(const std::string& token) const {
  absl::MutexLock lock(&mutex_);
  const auto found = pipes_.find(token);
  if (found != pipes_.end()) return found->second;
  return absl::NotFoundError("unknown ring: its socket has closed, or it was never attached");
}

int64_t Regions::count() const {
  absl::MutexLock lock(&mutex_);
  return static_cast<int64_t>(mappings_.size());
}

}  // namespace fanfold::server
