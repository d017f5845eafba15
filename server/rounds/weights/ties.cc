#include "server/rounds/weights/ties.h"

#include <cstring>
#include <map>
#include <numeric>
#include <string_view>

namespace fanfold::server {

std::vector<uint32_t> FindTies(std::span<const NamedTensor> items) {
  constexpr int64_t kSampleBytes = 1024;
  std::vector<uint32_t> ties(items.size());
  std::iota(ties.begin(), ties.end(), 0);
  bool any = false;
  // By size and first bytes. Each tensor is compared whole with at most one other.
  std::map<std::pair<int64_t, std::string_view>, uint32_t> firsts;
  for (uint32_t i = 0; i < items.size(); ++i) {
    const int64_t bytes = items[i].tensor.byte_count();
    if (bytes < kSampleBytes) continue;
    const auto* data = reinterpret_cast<const char*>(items[i].tensor.data.get());
    const uint32_t first = firsts.try_emplace({bytes, {data, kSampleBytes}}, i).first->second;
    if (first == i || !items[i].HasLayoutOf(items[first])) continue;
    const void* other = items[first].tensor.data.get();
    if (other != data && std::memcmp(data, other, bytes) != 0) continue;
    ties[i] = first;
    any = true;
  }
  return any ? ties : std::vector<uint32_t>();
}

}  // namespace fanfold::server
