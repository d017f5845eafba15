#include "kernels/cpu/sparse_phases.h"

#include <algorithm>
#include <cstring>
#include <numeric>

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
    std::byte* out = launch.At(kernel_.out) + start;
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
    cost = static_cast<double>(16 * count_ + bands_.count);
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

// Adds the updates to the table, band by band. Each pass adds the next segment of a band's list. If
// the list is longer than one segment, the band's sums stay in the scratch between passes.
class ScatterPhase final : public Phase {
 public:
  explicit ScatterPhase(const ScatterKernel& kernel)
      : kernel_(kernel),
        bands_(kernel),
        segment_(kMaxTaskCost / kElementCost / (bands_.columns + kUpdateElements)),
        load_(ChooseAddRow(kernel.out.dtype)),
        add_(ChooseAddRow(kernel.dtype)),
        round_(ChooseRound(kernel.out.dtype)) {
    passes = CeilDiv(kernel.count, segment_);
    const int64_t column_blocks = CeilDiv(kernel.width, bands_.columns);
    if (passes > 1) scratch_bytes = SumsOffset(column_blocks * passes);
    // Where most bands have no update, a task takes enough of them to have some work.
    const int64_t elements_per_band = CeilDiv(kernel.count * bands_.columns, bands_.count);
    bands_per_task_ = std::max<int64_t>(1, Bands::kAccumulators / elements_per_band);
    tasks = CeilDiv(bands_.count, bands_per_task_) * column_blocks;
    cost =
        kElementCost * static_cast<double>(kernel.count) * static_cast<double>(kernel.width + 4) +
        static_cast<double>(bands_.count * column_blocks) +
        kUncachedRowCost * static_cast<double>(kernel.rows * kernel.width > kCachedElements
                                                   ? std::min(kernel.count, kernel.rows)
                                                   : 0);
  }

  std::optional<Fault> Run(int64_t pass, int64_t task, const Launch& launch) const override {
    const int64_t groups = CeilDiv(bands_.count, bands_per_task_);
    const int64_t first = task % groups * bands_per_task_;
    const int64_t* starts = Bands::Starts(launch);
    for (int64_t band = first; band < std::min(bands_.count, first + bands_per_task_); ++band) {
      if (starts[band] + pass * segment_ < starts[band + 1])
        RunBand(pass, band, task / groups, launch);
    }
    return std::nullopt;
  }

 private:
  // Finding an update costs as much as adding this many of its elements.
  static constexpr int64_t kUpdateElements = 64;
  static constexpr int64_t kElementCost = 2;

  // In a table too large for the caches, each row waits for memory.
  static constexpr int64_t kCachedElements = 1 << 22;
  static constexpr double kUncachedRowCost = 512;

  // The rows of the table are scattered, so each is prefetched this many updates ahead.
  static constexpr int64_t kLookahead = 8;
  static constexpr int64_t kMaxPrefetchedBytes = 512;

  void RunBand(int64_t pass, int64_t band, int64_t column_block, const Launch& launch) const {
    const int64_t* const lists = bands_.Lists(launch);
    const auto* indices = reinterpret_cast<const int64_t*>(launch.slots[kernel_.indices]);
    const int64_t list = Bands::Starts(launch)[band], list_end = Bands::Starts(launch)[band + 1];
    const int64_t first = list + pass * segment_, end = std::min(list_end, first + segment_);
    const int64_t first_row = band * bands_.rows, first_column = column_block * bands_.columns;
    const int64_t rows = std::min(bands_.rows, kernel_.rows - first_row);
    const int64_t columns = std::min(bands_.columns, kernel_.width - first_column);
    // No two long lists start in the same segment, so that segment's number picks a set of sums.
    std::byte* const sums =
        list_end - list > segment_
            ? launch.scratch + SumsOffset(column_block * passes + list / segment_)
            : ThreadWorkspace(8 * Bands::kAccumulators);
    const int64_t bytes = ElementBytes(kernel_.out.dtype),
                  update_bytes = ElementBytes(kernel_.dtype);
    std::byte* const table = launch.At(kernel_.out) + first_column * bytes;
    const std::byte* const updates = launch.slots[kernel_.updates] + first_column * update_bytes;
    const auto table_row = [&](int64_t row) { return table + row * kernel_.width * bytes; };
    const auto sums_of = [&](int64_t row) { return sums + (row - first_row) * columns * 8; };
    // Visits the rows that the list names, or the whole band if that is fewer. A band is whole
    // rows, or part of one, and so is contiguous.
    const auto for_each_run = [&](auto visit) {
      if (list_end - list >= rows) return visit(first_row, rows * columns);
      for (int64_t at = list; at < list_end; ++at) visit(indices[lists[at]], columns);
    };

    if (pass == 0)
      for_each_run(
          [&](int64_t row, int64_t count) { load_(table_row(row), count, true, sums_of(row)); });
    for (int64_t at = first; at < end; ++at) {
      const int64_t ahead = lists[std::min(at + kLookahead, kernel_.count - 1)];
      for (int64_t i = 0; i < std::min(columns * bytes, kMaxPrefetchedBytes); i += kCacheLine)
        __builtin_prefetch(table_row(indices[ahead]) + i);
      add_(updates + lists[at] * kernel_.width * update_bytes, columns, false,
           sums_of(indices[lists[at]]));
    }
    if (end == list_end)
      for_each_run(
          [&](int64_t row, int64_t count) { round_(sums_of(row), count, 1, table_row(row)); });
  }

  // The offset in the scratch of a set of sums that is kept between passes. The sets follow the
  // lists.
  int64_t SumsOffset(int64_t set) const {
    return RoundUp(bands_.ListBytes(kernel_.count), kCacheLine) + set * 8 * Bands::kAccumulators;
  }

  const ScatterKernel kernel_;
  const Bands bands_;
  const int64_t segment_;
  const AddRowFunction load_, add_;
  const RoundFunction round_;
  int64_t bands_per_task_ = 1;
};

}  // namespace

void AppendPhases(const GatherKernel& kernel, Phases& phases) {
  phases.push_back(std::make_unique<GatherPhase>(kernel));
}

void AppendPhases(const ScatterKernel& kernel, Phases& phases) {
  for (const auto half : {BandPhase::Half::kCount, BandPhase::Half::kPlace})
    phases.push_back(std::make_unique<BandPhase>(kernel, half));
  phases.push_back(std::make_unique<ScatterPhase>(kernel));
}

}  // namespace fanfold::kernels::cpu
