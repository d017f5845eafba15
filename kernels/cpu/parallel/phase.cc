#include "kernels/cpu/parallel/phase.h"

namespace fanfold::kernels::cpu {

std::byte* ThreadWorkspace(int64_t bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(CeilDiv(bytes, sizeof(Line)));
  return reinterpret_cast<std::byte*>(lines.data());
}

}  // namespace fanfold::kernels::cpu
