// Gathering rows, and adding to them in an order that no thread count changes.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/core/arithmetic.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/phase.h"
#include "kernels/cpu/simd.h"

namespace fanfold::kernels::cpu {
namespace {

class GatherPhase final : public Phase {
 public:
  explicit GatherPhase(const GatherKernel& kernel)
      : kernel_(kernel), rows_per_task_(CeilDiv(1 << 17, kernel.row_bytes + 64)) {
    tasks = CeilDiv(kernel.count, rows_per_task_);
    cost = static_cast<double>(kernel.count) * (kernel.row_bytes / 2.0 + 32);
  }

  std::optional<Fault> Run(int64_t task, const Launch& launch) const override {
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[kernel_.indices]);
    const int64_t bytes = kernel_.row_bytes;
    for (int64_t i = task * rows_per_task_;
         i < std::min(kernel_.count, (task + 1) * rows_per_task_); ++i) {
      std::memcpy(launch.slots[kernel_.out] + i * bytes,
                  launch.slots[kernel_.table] + indices[i] * bytes, bytes);
    }
    return std::nullopt;
  }

 private:
  const GatherKernel kernel_;
  const int64_t rows_per_task_;
};

// A scatter's table is cut into bands of rows, each small enough to accumulate in the cache.
struct Bands {
  static constexpr int64_t kAccumulators = 1 << 13;

  explicit Bands(const ScatterKernel& kernel)
      : columns(std::min(kernel.width, kAccumulators)),
        rows(std::min(
            kAccumulators / columns,
            CeilDiv(kernel.rows, std::clamp<int64_t>(kernel.count * kernel.width >> 14, 1, 64)))),
        count(CeilDiv(kernel.rows, rows)) {}

  // The scratch holds where each band's list starts, and then the lists of updates.
  static int64_t* Starts(const Launch& launch) {
    return reinterpret_cast<int64_t*>(launch.scratch);
  }
  int64_t* Lists(const Launch& launch) const { return Starts(launch) + count + 2; }

  const int64_t columns, rows, count;
};

// A counting sort of the updates by band, which keeps their order.
class BandPhase final : public Phase {
 public:
  explicit BandPhase(const ScatterKernel& kernel)
      : bands_(kernel), count_(kernel.count), indices_(kernel.indices) {
    scratch_bytes = 8 * (bands_.count + 2 + count_);
    cost = 32 * static_cast<double>(count_ + bands_.count);
  }

  std::optional<Fault> Run(int64_t /*task*/, const Launch& launch) const override {
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[indices_]);
    int64_t* starts = Bands::Starts(launch);
    std::fill_n(starts, bands_.count + 2, 0);
    for (int64_t i = 0; i < count_; ++i) ++starts[indices[i] / bands_.rows + 2];
    std::partial_sum(starts, starts + bands_.count + 2, starts);
    for (int64_t i = 0; i < count_; ++i)
      bands_.Lists(launch)[starts[indices[i] / bands_.rows + 1]++] = i;
    return std::nullopt;
  }

 private:
  const Bands bands_;
  const int64_t count_;
  const int indices_;
};

template <typename T>
class ScatterPhase final : public Phase {
 public:
  explicit ScatterPhase(const ScatterKernel& kernel)
      : kernel_(kernel), bands_(kernel), round_(ChooseRound(kernel.out_dtype)) {
    tasks = bands_.count * CeilDiv(kernel.width, bands_.columns);
    cost = 4 * static_cast<double>(kernel.rows + kernel.count) * (kernel.width + 4.0);
  }

  std::optional<Fault> Run(int64_t task, const Launch& launch) const override {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    const int64_t band = task % bands_.count;
    const int64_t first_row = band * bands_.rows;
    const int64_t first_column = task / bands_.count * bands_.columns;
    const int64_t rows = std::min(bands_.rows, kernel_.rows - first_row);
    const int64_t columns = std::min(bands_.columns, kernel_.width - first_column);
    std::byte* workspace = ThreadWorkspace(8 * Bands::kAccumulators);
    auto* sums = reinterpret_cast<Wide*>(workspace);

    const auto* table = reinterpret_cast<const T*>(launch.slots[kernel_.table.slot]);
    const int64_t row_stride = kernel_.table.strides[0];
    const int64_t column_stride = kernel_.table.strides[1];
    for (int64_t row = 0; row < rows; ++row) {
      const T* in = table + (first_row + row) * row_stride + first_column * column_stride;
      for (int64_t j = 0; j < columns; ++j)
        sums[row * columns + j] = Convert<Wide>(in[j * column_stride]);
    }
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[kernel_.indices]);
    for (int64_t at = Bands::Starts(launch)[band]; at < Bands::Starts(launch)[band + 1]; ++at) {
      const int64_t i = bands_.Lists(launch)[at];
      const T* in = reinterpret_cast<const T*>(launch.slots[kernel_.updates]) + i * kernel_.width +
                    first_column;
      Wide* sum = sums + (indices[i] - first_row) * columns;
      for (int64_t j = 0; j < columns; ++j)
        sum[j] = EvaluateBinary<Primitive::kAdd>(sum[j], Convert<Wide>(in[j]));
    }
    // A band is whole rows, or part of one, and so is contiguous.
    round_(workspace, rows * columns, 1,
           launch.slots[kernel_.out] +
               (first_row * kernel_.width + first_column) * ElementBytes(kernel_.out_dtype));
    return std::nullopt;
  }

 private:
  const ScatterKernel kernel_;
  const Bands bands_;
  const RoundFunction round_;
};

}  // namespace

void AppendPhases(const GatherKernel& kernel, Phases& phases) {
  phases.push_back(std::make_unique<GatherPhase>(kernel));
}

void AppendPhases(const ScatterKernel& kernel, Phases& phases) {
  phases.push_back(std::make_unique<BandPhase>(kernel));
  VisitDType(kernel.dtype, [&]<typename T>(T) {
    if constexpr (!kIsHalf<T>) phases.push_back(std::make_unique<ScatterPhase<T>>(kernel));
  });
}

}  // namespace fanfold::kernels::cpu
