#include "server/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace fanfold::server {
namespace {

// This process's cgroup and its ancestors, any of which may set a limit.
std::vector<std::filesystem::path> Cgroups() {
  std::vector<std::filesystem::path> groups = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& name : std::filesystem::path(line.substr(4)))
      groups.push_back(groups.back() / name);
  }
  return groups;
}

}  // namespace

// An unlimited cgroup reads "max" under v2, which is no number, and -1 or a huge number under v1.
int AllowedCpus() {
  cpu_set_t allowed;
  int64_t cpus =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const auto& group : Cgroups()) {
    int64_t quota = 0;
    int64_t period = 0;
    const bool limited = std::ifstream(group / "cpu.max") >> quota >> period ||
                         (std::ifstream(group / "cpu/cpu.cfs_quota_us") >> quota &&
                          std::ifstream(group / "cpu/cpu.cfs_period_us") >> period);
    if (limited && quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  }
  return static_cast<int>(cpus);
}

int64_t AllowedMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& group : Cgroups()) {
    for (const char* name : {"memory.max", "memory/memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace fanfold::server
