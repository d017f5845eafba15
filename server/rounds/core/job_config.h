// What a worker says when it joins. JoinRequest in rounds.proto gives the meanings.

#ifndef FANFOLD_SERVER_ROUNDS_CORE_JOB_CONFIG_H_
#define FANFOLD_SERVER_ROUNDS_CORE_JOB_CONFIG_H_

#include <optional>
#include <string>
#include <vector>

#include "server/rounds/core/contribution.h"
#include "server/store/store.h"

namespace fanfold::server {

inline constexpr int kMaxWorldSize = 1024;

// The settings on which all workers of a job must agree.
struct JobConfig {
  bool elastic() const { return min_workers > 0; }
  int server_count() const { return std::max<int>(1, static_cast<int>(servers.size())); }

  // This server's stripes of each of a part's tensors.
  std::vector<base::TensorStripes> StripesOf(std::span<const NamedTensor> items, int part) const {
    std::vector<int64_t> sizes;
    sizes.reserve(items.size());
    for (const NamedTensor& item : items) sizes.push_back(item.tensor.byte_count());
    return base::StripesOf(sizes, server_index, server_count(), part);
  }

  int world_size = 0, min_workers = 0;
  Clock::duration straggler_wait{};
  std::vector<std::string> servers;  // Empty if the job has one server.
  int server_index = 0;
  bool durable = false;
};

struct JoinParams {
  Key job;
  JobConfig config;
  std::optional<int> rank;
  std::string host;
  int64_t pid = 0;
  uint64_t epoch = 0, worker_id = 0;
  bool rejoin = false, any_rank = false, outlasts_others = false;
};

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_CORE_JOB_CONFIG_H_
