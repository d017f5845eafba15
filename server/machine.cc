#include "server/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace fanfold::server {
namespace {

// The folders of this process's cgroups and their ancestors, any of which may set a limit. Each
// line of the file is ID:CONTROLLERS:PATH. Under v2 there is one hierarchy, whose CONTROLLERS is
// empty. Under v1 each is mounted under that list, or under each name in it, or both. A container
// may have its own cgroup mounted as the root, so folders that do not exist are among these.
std::vector<std::filesystem::path> Cgroups() {
  const std::filesystem::path root = "/sys/fs/cgroup";
  std::vector<std::filesystem::path> groups;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    std::set<std::string> mounts = absl::StrSplit(fields[1], ',');
    mounts.insert(fields[1]);
    for (const std::string& mount : mounts) {
      groups.push_back(root / mount);
      for (const auto& name : std::filesystem::path(fields[2]).relative_path())
        groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

}  // namespace

// A cgroup with no limit reads "max" under v2, which fails to parse, and -1 or a huge number under
// v1.
int AllowedCpus() {
  cpu_set_t allowed;
  int64_t cpus =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const auto& group : Cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    const bool limited = std::ifstream(group / "cpu.max") >> quota >> period ||
                         (std::ifstream(group / "cpu.cfs_quota_us") >> quota &&
                          std::ifstream(group / "cpu.cfs_period_us") >> period);
    if (limited && quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  }
  return static_cast<int>(cpus);
}

int64_t AllowedMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& group : Cgroups()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace fanfold::server
