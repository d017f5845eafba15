#include "kernels/cpu/tiling/box_runner.h"

#include <algorithm>
#include <cstring>

#include "absl/container/fixed_array.h"
#include "kernels/cpu/tiling/tile_runner.h"

namespace fanfold::kernels::cpu {
namespace {

class BoxRunner : TileRunner {
 public:
  BoxRunner(const TileProgram& program, const Launch& launch, std::byte* workspace)
      : TileRunner(program, launch, workspace),
        tiling_(program.grid.tiling),
        launch_(launch),
        box_memory_(workspace),
        origin_(program.extents.size()),
        extents_(program.extents.size()),
        sum_strides_(program.reductions.size()) {}

  // Runs a box's slice for `pass`. `first` and `last` tell its place among the task's boxes.
  std::optional<Fault> Run(int64_t pass, int64_t box, bool first, bool last) {
    if (!Enter(pass, box) ||
        (stores_.empty() && program_.output_pointers.empty() && program_.reductions.empty()))
      return std::nullopt;
    const auto of_one_box = [&](const TileProgram::Reduction& reduction) {
      return program_.accesses[reduction.operand].strides[0] != 0;
    };
    for (size_t i = 0; i < program_.reductions.size(); ++i) {
      const TileProgram::Reduction& reduction = program_.reductions[i];
      if (reduction.points_in_tile != 0) continue;
      operands_[reduction.operand].offset = 0;
      if (first || of_one_box(reduction)) StartSums(reduction, sum_strides_[i]);
    }
    if ((first && !ComputeInvariants()) || !WalkBox()) return fault_;
    for (const TileProgram::Reduction& reduction : program_.reductions) {
      if (reduction.points_in_tile == 0 && (last || of_one_box(reduction))) WriteSums(reduction);
    }
    if ((stream_ || program_.streams_short_sums) && last) FinishStreaming();
    return std::nullopt;
  }

 private:
  // Moves the operands to a box. Returns false if the box is short, and has no slice for this pass.
  bool Enter(int64_t pass, int64_t box) {
    const Grid& grid = program_.grid;
    for (size_t axis = extents_.size(); axis-- > 0;) {
      const int64_t count = grid.counts[axis];
      origin_[axis] = count == 1 ? 0 : std::exchange(box, box / count) % count * grid.box[axis];
      extents_[axis] = std::min(grid.box[axis], program_.extents[axis] - origin_[axis]);
    }
    for (size_t axis = grid.slice.size(); axis-- > 0;) {
      const int64_t slices = CeilDiv(grid.box[axis], grid.slice[axis]);
      const int64_t done = pass % slices * grid.slice[axis];
      pass /= slices;
      origin_[axis] += done;
      extents_[axis] = std::min(grid.slice[axis], extents_[axis] - done);
      if (extents_[axis] <= 0) return false;
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Access& access = program_.accesses[i];
      const bool in_box = access.slot == TileProgram::kBoxSlot;
      operands_[i].offset = in_box ? 0 : Dot(origin_, access.strides);
      if (in_box) operands_[i].held_count = 0;
    }
    return true;
  }

  static int64_t Dot(const Shape& a, const Shape& b) {
    int64_t sum = 0;
    for (size_t axis = 0; axis < a.size(); ++axis) sum += a[axis] * b[axis];
    return sum;
  }

  void Move(int axis, int64_t steps) {
    for (Operand& operand : operands_) operand.offset += steps * operand.strides[axis];
  }

  void StartSums(const TileProgram::Reduction& reduction, Shape& strides) {
    strides = program_.accesses[reduction.operand].strides;
    int64_t count = 1;
    for (size_t axis = strides.size(); axis-- > 0;) {
      if (strides[axis] != 0) strides[axis] = std::exchange(count, count * extents_[axis]);
    }
    operands_[reduction.operand] = {workspace_ + reduction.sums_offset, strides.data(), 8};
    ResetSums(reduction.op, reduction.dtype, count, workspace_ + reduction.sums_offset);
    if (!Resumes(reduction)) return;
    ForEachRunOfSums(reduction, [](std::byte* sums, int64_t length, const std::byte* saved) {
      std::memcpy(sums, saved, 8 * length);
    });
  }

  // Whether an earlier slice of this box has added to the same accumulators.
  bool Resumes(const TileProgram::Reduction& reduction) const {
    const Shape& strides = program_.accesses[reduction.operand].strides;
    for (size_t axis = 0; axis < program_.grid.slice.size(); ++axis) {
      if (strides[axis] == 0 && origin_[axis] % program_.grid.box[axis] != 0) return true;
    }
    return false;
  }

  // Returns the outermost axis that divides among the ways with little left over, or -1.
  int InterleaveAxis() const {
    const int64_t ways = program_.ways;
    for (int axis = 0; axis <= tiling_.cut && ways > 1; ++axis) {
      // The ways share one set of tile sums. So they must reduce into the same results, and for
      // float64 they must not exceed the grid's limit on consecutive additions.
      const auto breaks_tile_sums = [&](const TileProgram::Reduction& r) {
        return r.reduce_tile_sums != nullptr && axis != tiling_.cut &&
               (operands_[r.operand].strides[axis] != 0 || r.dtype == DType::kFloat64);
      };
      if (std::ranges::any_of(program_.reductions, breaks_tile_sums)) continue;
      const int64_t units = extents_[axis] / (axis == tiling_.cut ? tiling_.chunk : 1);
      if (units >= ways && units % ways * 4 <= units) return axis;
    }
    return -1;
  }

  void SetInterleave(int64_t ways, int axis, int64_t length) {
    ways_ = ways;
    calls_per_tile_ = program_.reduces_in_place ? 1 : ways;
    moving_.clear();
    for (Operand& operand : operands_) {
      operand.gap = operand.strides[axis] * length;
      operand.step =
          operand.strides[tiling_.cut] * tiling_.chunk - (calls_per_tile_ - 1) * operand.gap;
      if (operand.gap != 0 || operand.step != 0) moving_.push_back(&operand);
    }
  }

  bool WalkBox() {
    Shape extents = extents_;
    if (const int axis = InterleaveAxis(); axis >= 0) {
      const int64_t unit = axis == tiling_.cut ? tiling_.chunk : 1;
      const int64_t length = extents[axis] = extents[axis] / (program_.ways * unit) * unit;
      SetInterleave(program_.ways, axis, length);
      if (!Walk(extents, 0)) return false;
      Move(axis, program_.ways * length);
      extents[axis] = extents_[axis] - program_.ways * length;
      if (extents[axis] == 0) return true;
    }
    SetInterleave(1, 0, 0);
    return Walk(extents, 0);
  }

  // Runs the tiles within `extents`, from `axis` inward. It leaves the operands' offsets as it
  // found them.
  bool Walk(const Shape& extents, int axis) {
    if (axis == tiling_.cut) return WalkRow(extents[axis]);
    for (int64_t i = 0; i < extents[axis]; ++i) {
      if (!Walk(extents, axis + 1)) return false;
      if (i == 0 && axis + 1 == tiling_.cut && program_.chains_only && !stream_ && ways_ == 1 &&
          extents[axis + 1] <= tiling_.chunk) {
        i = RepeatTile(axis, extents[axis] - 1, extents[axis + 1] * tiling_.inner);
        Move(axis, i);
      }
      Move(axis, i + 1 < extents[axis] ? 1 : -i);
    }
    return true;
  }

  bool WalkRow(int64_t extent) {
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.reduce_tile_sums != nullptr)
        ResetSums(r.op, r.dtype, std::min(extent, r.tile_sums_extent) * tiling_.inner,
                  workspace_ + r.tile_sums_offset);
    }
    for (int64_t done = 0;; done += tiling_.chunk) {
      const int64_t count = std::min(tiling_.chunk, extent - done) * tiling_.inner;
      for (int64_t way = 1;; ++way) {
        if (!RunTile(count)) return false;
        if (way == calls_per_tile_) break;
        for (Operand* operand : moving_) operand->offset += operand->gap;
      }
      for (Operand* operand : moving_) operand->offset += operand->step;
      if (done + tiling_.chunk >= extent) {
        Move(tiling_.cut, -done - tiling_.chunk);
        break;
      }
    }
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.reduce_tile_sums != nullptr) ReduceTileSums(r, std::min(extent, r.tile_sums_extent));
    }
    return true;
  }

  // Reduces the tile sums into the box's accumulators. It halves them first, since that leaves few
  // of the slow, short runs.
  void ReduceTileSums(const TileProgram::Reduction& r, int64_t steps) {
    std::byte* tile_sums = workspace_ + r.tile_sums_offset;
    while (steps > 1) {
      const int64_t half = steps / 2;
      steps -= half;
      r.reduce_tile_sums(tile_sums + steps * tiling_.inner * 8, half * tiling_.inner,
                         ElementwiseLayout(), {}, tile_sums);
    }
    r.reduce_tile_sums(tile_sums, tiling_.inner, r.layout, {}, At(r.operand));
  }

  void WriteSums(const TileProgram::Reduction& reduction) {
    ForEachRunOfSums(reduction, [&](const std::byte* sums, int64_t length, std::byte* destination) {
      reduction.round(sums, length, reduction.partial ? 1 : reduction.divisor, destination);
    });
  }

  // Calls visit(accumulators, length, destination) for each contiguous run of sums. The destination
  // is in the output, or in this box's split of the partial sums.
  template <typename Visitor>
  void ForEachRunOfSums(const TileProgram::Reduction& reduction, Visitor visit) {
    const Access& output = program_.accesses[reduction.operand];
    int64_t split = 0;
    int64_t length = 1;  // Of the runs that are contiguous in the output.
    Shape runs(extents_.size(), 1);
    for (size_t axis = 0; axis < extents_.size(); ++axis) {
      if (output.strides[axis] == 0)
        split = split * program_.grid.counts[axis] + origin_[axis] / program_.grid.box[axis];
    }
    for (size_t axis = extents_.size(); axis-- > 0;) {
      if (output.strides[axis] == length) {
        length *= extents_[axis];
      } else if (output.strides[axis] != 0) {
        runs[axis] = extents_[axis];
      }
    }
    if (output.slot == TileProgram::kBoxSlot)
      return visit(workspace_ + reduction.sums_offset, length,
                   box_memory_ + output.offset * ElementBytes(output.dtype));
    split /= program_.grid.boxes_per_task;
    const bool partial = reduction.partial;
    const int64_t bytes = partial ? 8 : ElementBytes(output.dtype);
    std::byte* base = partial
                          ? launch_.scratch + reduction.scratch_offset + split * reduction.pitch * 8
                          : launch_.slots[output.slot];
    base += Dot(origin_, output.strides) * bytes;
    for (int64_t run = 0, count = ElementCount(runs); run < count; ++run) {
      visit(workspace_ + reduction.sums_offset + run * length * 8, length,
            base + OffsetOf(run, runs, output.strides) * bytes);
    }
  }

  const Tiling tiling_;
  const Launch& launch_;
  std::byte* const box_memory_;
  Shape origin_, extents_;
  // The operands whose offsets change along a row of tiles.
  absl::InlinedVector<Operand*, 12> moving_;
  absl::InlinedVector<Shape, 2> sum_strides_;
  int64_t calls_per_tile_ = 1;  // The calls to RunTile that cover one tile of each way.
};

}  // namespace

std::optional<Fault> RunBoxes(std::span<const TileProgram> stages, int64_t pass, int64_t task,
                              const Launch& launch) {
  std::byte* workspace =
      ThreadWorkspace(stages.back().workspace_offset + stages.back().workspace_bytes);
  // A runner points into itself, so it must not move.
  absl::FixedArray<std::optional<BoxRunner>, 4> runners(stages.size());
  for (size_t i = 0; i < stages.size(); ++i) runners[i].emplace(stages[i], launch, workspace);
  const Grid& grid = stages[0].grid;
  const int64_t first = task * grid.boxes_per_task;
  const int64_t end = std::min(grid.boxes(), first + grid.boxes_per_task);
  for (int64_t box = first; box < end; ++box) {
    for (std::optional<BoxRunner>& runner : runners) {
      if (auto fault = runner->Run(pass, box, box == first, box + 1 == end)) return fault;
    }
  }
  return std::nullopt;
}

}  // namespace fanfold::kernels::cpu
