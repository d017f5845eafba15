#include "client/cpp/calls/kept_programs.h"

#include <iterator>

namespace fanfold::internal {

std::string KeptPrograms::Find(const Graph& graph, v1::StreamRequest& message) {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = tokens_.equal_range(graph.identity);
  if (first != last) {
    for (auto spare = std::next(first); spare != last; spare = tokens_.erase(spare))
      message.add_forget_programs(spare->second);
    return first->second;
  }
  // A search for programs that are gone takes a constant time for each miss, on average.
  if (++misses_ < tokens_.size() / 8) return "";
  misses_ = 0;
  std::erase_if(tokens_, [&](const auto& entry) {
    const bool gone = entry.first.expired();
    if (gone) message.add_forget_programs(entry.second);
    return gone;
  });
  return "";
}

void KeptPrograms::Add(const Graph& graph, const std::string& token) {
  const std::lock_guard lock(mutex_);
  tokens_.emplace(graph.identity, token);
}

}  // namespace fanfold::internal
