#include "kernels/cpu/scan_phases.h"

#include <algorithm>

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"

namespace fanfold::kernels::cpu {
namespace {

// A task scans several blocks. A block is one chunk of up to kColumns neighbouring lines.
template <typename T, typename Out>
class ScanPhase final : public Phase {
 public:
  explicit ScanPhase(ScanKernel kernel)
      : kernel_(std::move(kernel)),
        across_(CeilDiv(kernel_.inner, kColumns)),
        blocks_(kernel_.outer * kernel_.chunks() * across_),
        blocks_per_task_(CeilDiv(kTaskElements, std::min(kernel_.length, ScanKernel::kChunk) *
                                                    std::min(kernel_.inner, kColumns))) {
    tasks = CeilDiv(blocks_, blocks_per_task_);
    cost = 8 * static_cast<double>(kernel_.outer * kernel_.length * kernel_.inner);
  }

  std::optional<Fault> Run(int64_t /*pass*/, int64_t task, const Launch& launch) const override {
    const int64_t end = std::min(blocks_, (task + 1) * blocks_per_task_);
    for (int64_t block = task * blocks_per_task_; block < end; ++block) {
      // With one column, the compiler keeps the sum in a register.
      kernel_.inner == 1 ? RunBlock<1>(block, launch) : RunBlock<kColumns>(block, launch);
    }
    return std::nullopt;
  }

 private:
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  static constexpr int64_t kColumns = 256, kTaskElements = 1 << 15;

  template <int64_t kMostColumns>
  void RunBlock(int64_t block, const Launch& launch) const {
    using enum ScanKernel::Mode;
    const int64_t inner = kernel_.inner, column = block % across_ * kColumns;
    const int64_t columns = kMostColumns == 1 ? 1 : std::min(kMostColumns, inner - column);
    const int64_t chunk = block / across_;  // Counted through all of the outer axis.
    const int64_t start = chunk % kernel_.chunks() * ScanKernel::kChunk;
    const int64_t length = std::min(ScanKernel::kChunk, kernel_.length - start);
    const auto* x = reinterpret_cast<const T*>(launch.slots[kernel_.x]);
    auto* out = launch.At<Out>(kernel_.out);
    Wide sums[kMostColumns];
    std::fill_n(sums, columns, 0);
    if (kernel_.starts != Access::kNoSlot) {
      const auto* starts = reinterpret_cast<const Wide*>(launch.slots[kernel_.starts]);
      std::copy_n(starts + chunk * inner + column, columns, sums);
    }
    const auto store = [&](int64_t at) {
      for (int64_t j = 0; j < columns; ++j) out[at + j] = Convert<Out>(sums[j]);
    };
    const ScanKernel::Mode mode = kernel_.mode;
    const int64_t step = kernel_.reverse ? -inner : inner;
    const int64_t first_row = chunk / kernel_.chunks() * kernel_.length + start;
    int64_t at = (first_row + (kernel_.reverse ? length - 1 : 0)) * inner + column;
    for (int64_t i = 0; i < length; ++i, at += step) {
      if (mode == kExclusive) store(at);
      for (int64_t j = 0; j < columns; ++j)
        sums[j] = EvaluateBinary<Primitive::kAdd>(sums[j], Convert<Wide>(x[at + j]));
      if (mode == kInclusive) store(at);
    }
    if (mode == kTotals) store(chunk * inner + column);
  }

  const ScanKernel kernel_;
  const int64_t across_, blocks_, blocks_per_task_;
};

}  // namespace

// A result has its operand's dtype, the wide one, or 16 bits where the operand is float32.
void AppendPhases(const ScanKernel& kernel, Phases& phases) {
  VisitDType(kernel.dtype, [&]<typename T>(T) {
    VisitDType(kernel.out.dtype, [&]<typename Out>(Out) {
      constexpr bool kSameKind = std::is_integral_v<T> == std::is_integral_v<Out>;
      constexpr bool kFits = sizeof(Out) >= sizeof(T) || (kIsHalf<Out> && sizeof(T) == 4);
      if constexpr (sizeof(T) >= 4 && kSameKind && kFits)
        phases.push_back(std::make_unique<ScanPhase<T, Out>>(kernel));
    });
  });
}

}  // namespace fanfold::kernels::cpu
