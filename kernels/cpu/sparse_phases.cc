#include "kernels/cpu/sparse_phases.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/common/arithmetic.h"
#include "kernels/core/scalar.h"
#include "kernels/cpu/simd/moves.h"

namespace fanfold::kernels::cpu {
namespace {

// A task copies several short rows, or one piece of a long row.
class GatherPhase final : public Phase {
 public:
  explicit GatherPhase(const GatherKernel& kernel)
      : kernel_(kernel),
        rows_per_task_(CeilDiv(1 << 17, kernel.row_bytes + 64)),
        pieces_(CeilDiv(kernel.row_bytes, kPieceBytes)) {
    tasks = CeilDiv(kernel.count, rows_per_task_) * pieces_;
    cost = static_cast<double>(kernel.count) * (kernel.row_bytes / 2.0 + 32);
  }

  std::optional<Fault> Run(int64_t /*pass*/, int64_t task, const Launch& launch) const override {
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[kernel_.indices]);
    const int64_t pitch = kernel_.row_bytes, start = task % pieces_ * kPieceBytes;
    const int64_t bytes = std::min(kPieceBytes, pitch - start);
    const int64_t first = task / pieces_ * rows_per_task_;
    const int64_t end = std::min(kernel_.count, first + rows_per_task_);
    const std::byte* table = launch.slots[kernel_.table] + start;
    std::byte* out = launch.slots[kernel_.out] + start;
    for (int64_t i = first; i < end; ++i)
      std::memcpy(out + i * pitch, table + indices[i] * pitch, bytes);
    return std::nullopt;
  }

 private:
  static constexpr int64_t kPieceBytes = 1 << 22;

  const GatherKernel kernel_;
  const int64_t rows_per_task_, pieces_;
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

  // The scratch holds the start of each band's list of updates, and then the lists themselves.
  static int64_t* Starts(const Launch& launch) {
    return reinterpret_cast<int64_t*>(launch.scratch);
  }
  int64_t* Lists(const Launch& launch) const { return Starts(launch) + count + 2; }

  int64_t ListBytes(int64_t updates) const { return 8 * (count + 2 + updates); }

  const int64_t columns, rows, count;
};

// One half of a stable counting sort of the updates by band. Each pass takes the next segment of
// the updates.
class BandPhase final : public Phase {
 public:
  enum class Half : uint8_t { kCount, kPlace };

  BandPhase(const ScatterKernel& kernel, Half half)
      : bands_(kernel), count_(kernel.count), indices_(kernel.indices), half_(half) {
    passes = CeilDiv(count_, kSegment);
    scratch_bytes = bands_.ListBytes(count_);
    cost = 16 * static_cast<double>(count_ + bands_.count);
  }

  std::optional<Fault> Run(int64_t pass, int64_t /*task*/, const Launch& launch) const override {
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[indices_]);
    int64_t* starts = Bands::Starts(launch);
    const int64_t first = pass * kSegment, end = std::min(count_, first + kSegment);
    if (half_ == Half::kPlace) {
      for (int64_t i = first; i < end; ++i)
        bands_.Lists(launch)[starts[indices[i] / bands_.rows + 1]++] = i;
      return std::nullopt;
    }
    if (first == 0) std::fill_n(starts, bands_.count + 2, 0);
    for (int64_t i = first; i < end; ++i) ++starts[indices[i] / bands_.rows + 2];
    if (end == count_) std::partial_sum(starts, starts + bands_.count + 2, starts);
    return std::nullopt;
  }

 private:
  static constexpr int64_t kSegment = 1 << 20;

  const Bands bands_;
  const int64_t count_;
  const int indices_;
  const Half half_;
};

// Adds the updates to the table, one band in each task. Each pass adds the next segment of a band's
// list. If the list is longer than one segment, the band's sums stay in the scratch between passes.
template <typename T>
class ScatterPhase final : public Phase {
 public:
  explicit ScatterPhase(const ScatterKernel& kernel)
      : kernel_(kernel),
        bands_(kernel),
        segment_(kMaxTaskCost / kElementCost / (bands_.columns + kUpdateElements)),
        round_(ChooseRound(kernel.out_dtype)) {
    passes = CeilDiv(kernel.count, segment_);
    tasks = bands_.count * CeilDiv(kernel.width, bands_.columns);
    if (passes > 1) scratch_bytes = SumsOffset(CeilDiv(kernel.width, bands_.columns) * passes);
    cost = kElementCost * static_cast<double>(kernel.rows + kernel.count) *
           static_cast<double>(kernel.width + 4);
  }

  std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const override {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
    const int64_t band = task % bands_.count;
    const int64_t list = Bands::Starts(launch)[band], list_end = Bands::Starts(launch)[band + 1];
    const int64_t first = list + pass * segment_, end = std::min(list_end, first + segment_);
    if (pass > 0 && first >= list_end) return std::nullopt;
    const int64_t first_row = band * bands_.rows;
    const int64_t first_column = task / bands_.count * bands_.columns;
    const int64_t rows = std::min(bands_.rows, kernel_.rows - first_row);
    const int64_t columns = std::min(bands_.columns, kernel_.width - first_column);
    // No two long lists start in the same segment, so that segment's number picks a set of sums.
    std::byte* workspace =
        list_end - list > segment_
            ? launch.scratch + SumsOffset(task / bands_.count * passes + list / segment_)
            : ThreadWorkspace(8 * Bands::kAccumulators);
    auto* sums = reinterpret_cast<Wide*>(workspace);

    const auto* table = reinterpret_cast<const T*>(launch.slots[kernel_.table.slot]);
    const int64_t row_stride = kernel_.table.strides[0];
    const int64_t column_stride = kernel_.table.strides[1];
    for (int64_t row = 0; row < rows && pass == 0; ++row) {
      const T* in = table + (first_row + row) * row_stride + first_column * column_stride;
      for (int64_t j = 0; j < columns; ++j)
        sums[row * columns + j] = Convert<Wide>(in[j * column_stride]);
    }
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[kernel_.indices]);
    for (int64_t at = first; at < end; ++at) {
      const int64_t i = bands_.Lists(launch)[at];
      const T* in = reinterpret_cast<const T*>(launch.slots[kernel_.updates]) + i * kernel_.width +
                    first_column;
      Wide* sum = sums + (indices[i] - first_row) * columns;
      for (int64_t j = 0; j < columns; ++j)
        sum[j] = EvaluateBinary<Primitive::kAdd>(sum[j], Convert<Wide>(in[j]));
    }
    if (end < list_end) return std::nullopt;
    // A band is whole rows, or part of one, and so is contiguous.
    round_(workspace, rows * columns, 1,
           launch.slots[kernel_.out] +
               (first_row * kernel_.width + first_column) * ElementBytes(kernel_.out_dtype));
    return std::nullopt;
  }

 private:
  // Finding an update costs as much as adding this many of its elements.
  static constexpr int64_t kUpdateElements = 64;
  static constexpr int64_t kElementCost = 4;

  // The offset in the scratch of a set of sums that is kept between passes. The sets follow the
  // lists.
  int64_t SumsOffset(int64_t set) const {
    return RoundUp(bands_.ListBytes(kernel_.count), kCacheLine) + set * 8 * Bands::kAccumulators;
  }

  const ScatterKernel kernel_;
  const Bands bands_;
  const int64_t segment_;
  const RoundFunction round_;
};

}  // namespace

void AppendPhases(const GatherKernel& kernel, Phases& phases) {
  phases.push_back(std::make_unique<GatherPhase>(kernel));
}

void AppendPhases(const ScatterKernel& kernel, Phases& phases) {
  for (const auto half : {BandPhase::Half::kCount, BandPhase::Half::kPlace})
    phases.push_back(std::make_unique<BandPhase>(kernel, half));
  VisitDType(kernel.dtype, [&]<typename T>(T) {
    if constexpr (!kIsHalf<T>) phases.push_back(std::make_unique<ScatterPhase<T>>(kernel));
  });
}

}  // namespace fanfold::kernels::cpu
