// The interpreter: walks one box tile by tile.

#include <algorithm>
#include <cstring>

#include "kernels/cpu/tile_program.h"

namespace fanfold::kernels::cpu {
namespace {

class BoxRunner {
 public:
  BoxRunner(const TileProgram& program, int64_t task, const Launch& launch)
      : program_(program),
        tiling_(program.grid.tiling),
        launch_(launch),
        workspace_(ThreadWorkspace(program.workspace_bytes)),
        origin_(program.extents.size()),
        extents_(program.extents.size()),
        operand_storage_(program.accesses.size()),
        value_storage_(program.registers.size()),
        sum_strides_(program.reductions.size()) {
    const Grid& grid = program.grid;
    for (size_t axis = extents_.size(); axis-- > 0; task /= grid.counts[axis]) {
      origin_[axis] = task % grid.counts[axis] * grid.box[axis];
      extents_[axis] = std::min(grid.box[axis], program.extents[axis] - origin_[axis]);
    }
    for (size_t value = 0; value < values_.size(); ++value) values_[value] = Register(value);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Access& access = program.accesses[i];
      operands_[i] = {access.slot == Access::kNoSlot ? nullptr : launch.slots[access.slot],
                      access.strides.data(), ElementBytes(access.dtype),
                      Dot(origin_, access.strides)};
    }
    for (const TileProgram::Load& load : program.loads)
      operands_[load.operand].offset += load.start;
    if (const auto& copy = program.optional_copy;
        copy && launch.slots[copy->from] == launch.slots[copy->to]) {
      stores_ = {};
      stored_ = {};
    }
    // An output that replaces an input is in the cache already, and gains nothing by streaming.
    stream_ = program.stream != nullptr && std::ranges::all_of(stored_, [&](int output) {
                const std::byte* base = operands_[output].base;
                return reinterpret_cast<uintptr_t>(base) % kLine == 0 &&
                       std::ranges::count(operands_, base, &Operand::base) == 1;
              });
  }

  std::optional<Fault> Run() {
    if (stored_.empty() && program_.reductions.empty()) return std::nullopt;
    for (size_t i = 0; i < program_.reductions.size(); ++i)
      StartSums(program_.reductions[i], sum_strides_[i]);
    static const Runs kRepeated{0, 0, {0}};
    for (const TileProgram::Constant& constant : program_.constants) {
      constant.fill(reinterpret_cast<const std::byte*>(&constant.element), 8, kRepeated, kStrip,
                    values_[constant.value]);
    }
    for (const TileProgram::Load& scalar : program_.scalars) GatherTile(scalar, kStrip);
    if (!Compute(program_.invariants, kStrip) || !WalkBox()) return fault_;
    for (const TileProgram::Reduction& reduction : program_.reductions) WriteSums(reduction);
    if (stream_) FinishStreaming();
    return std::nullopt;
  }

 private:
  // A tensor, or a reduction's accumulators.
  struct Operand {
    std::byte* base = nullptr;
    const int64_t* strides = nullptr;
    int64_t element_bytes = 0;
    int64_t offset = 0;  // Of the current tile, in elements.
    int64_t step = 0;    // To the next tile of the row.
    int64_t gap = 0;     // To the same tile of the next strand.

    // What an input's register holds, so that a repeating tile is gathered once.
    int64_t held_offset = -1, held_count = 0;
  };

  static int64_t Dot(const Shape& a, const Shape& b) {
    int64_t sum = 0;
    for (size_t axis = 0; axis < a.size(); ++axis) sum += a[axis] * b[axis];
    return sum;
  }

  std::byte* Register(size_t value) const { return workspace_ + program_.registers[value]; }

  void Move(int axis, int64_t steps) {
    for (Operand& operand : operands_) operand.offset += steps * operand.strides[axis];
  }

  void StartSums(const TileProgram::Reduction& reduction, Shape& strides) {
    if (reduction.points_in_tile != 0) return;
    strides = program_.accesses[reduction.operand].strides;
    int64_t count = 1;
    for (size_t axis = strides.size(); axis-- > 0;) {
      if (strides[axis] != 0) strides[axis] = std::exchange(count, count * extents_[axis]);
    }
    operands_[reduction.operand] = {workspace_ + reduction.sums_offset, strides.data(), 8};
    ResetSums(reduction.op, reduction.dtype, count, workspace_ + reduction.sums_offset);
  }

  // The outermost axis that divides into strands with little left over, or -1.
  int StrandAxis() const {
    const int64_t strands = program_.strands;
    for (int axis = 0; axis <= tiling_.cut && strands > 1; ++axis) {
      // Strands share a row's stack, which for float64 must stay within the grid's longest chain.
      const auto spoils_stack = [&](const TileProgram::Reduction& r) {
        return r.unstack != nullptr && axis != tiling_.cut &&
               (operands_[r.operand].strides[axis] != 0 || r.dtype == DType::kFloat64);
      };
      if (std::ranges::any_of(program_.reductions, spoils_stack)) continue;
      const int64_t units = extents_[axis] / (axis == tiling_.cut ? tiling_.chunk : 1);
      if (units >= strands && units % strands * 4 <= units) return axis;
    }
    return -1;
  }

  void SetStrands(int64_t strands, int axis, int64_t length) {
    strands_ = strands;
    turns_ = program_.folds_in_place ? 1 : strands;
    moving_.clear();
    for (Operand& operand : operands_) {
      operand.gap = operand.strides[axis] * length;
      operand.step = operand.strides[tiling_.cut] * tiling_.chunk - (turns_ - 1) * operand.gap;
      if (operand.gap != 0 || operand.step != 0) moving_.push_back(&operand);
    }
  }

  bool WalkBox() {
    Shape extents = extents_;
    if (const int axis = StrandAxis(); axis >= 0) {
      const int64_t unit = axis == tiling_.cut ? tiling_.chunk : 1;
      const int64_t length = extents[axis] = extents[axis] / (program_.strands * unit) * unit;
      SetStrands(program_.strands, axis, length);
      if (!Walk(extents, 0)) return false;
      Move(axis, program_.strands * length);
      extents[axis] = extents_[axis] - program_.strands * length;
      if (extents[axis] == 0) return true;
    }
    SetStrands(1, 0, 0);
    return Walk(extents, 0);
  }

  // Leaves the operands where it found them.
  bool Walk(const Shape& extents, int axis) {
    if (axis == tiling_.cut) return WalkRow(extents[axis]);
    for (int64_t i = 0; i < extents[axis]; ++i) {
      if (!Walk(extents, axis + 1)) return false;
      Move(axis, i + 1 < extents[axis] ? 1 : -i);
    }
    return true;
  }

  bool WalkRow(int64_t extent) {
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.unstack != nullptr)
        ResetSums(r.op, r.dtype, std::min(extent, r.stack_steps) * tiling_.inner,
                  workspace_ + r.stack_offset);
    }
    for (int64_t done = 0;; done += tiling_.chunk) {
      const int64_t count = std::min(tiling_.chunk, extent - done) * tiling_.inner;
      for (int64_t strand = 1;; ++strand) {
        if (!RunTile(count)) return false;
        if (strand == turns_) break;
        for (Operand* operand : moving_) operand->offset += operand->gap;
      }
      for (Operand* operand : moving_) operand->offset += operand->step;
      if (done + tiling_.chunk >= extent) {
        Move(tiling_.cut, -done - tiling_.chunk);
        break;
      }
    }
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.unstack != nullptr) Unstack(r, std::min(extent, r.stack_steps));
    }
    return true;
  }

  // Halving first leaves few of the short runs, which are slow.
  void Unstack(const TileProgram::Reduction& r, int64_t steps) {
    std::byte* stack = workspace_ + r.stack_offset;
    while (steps > 1) {
      const int64_t half = steps / 2;
      steps -= half;
      r.unstack(stack + steps * tiling_.inner * 8, half * tiling_.inner, Elementwise(), {}, stack);
    }
    r.unstack(stack, tiling_.inner, r.folding, {}, At(r.operand));
  }

  std::byte* At(int operand) const {
    return operands_[operand].base + operands_[operand].offset * operands_[operand].element_bytes;
  }

  Prefetch PrefetchOf(const TileProgram::Lookahead& lookahead) const {
    if (lookahead.bytes == 0) return {reinterpret_cast<uintptr_t>(workspace_), 0};
    return {reinterpret_cast<uintptr_t>(At(lookahead.operand)) + lookahead.distance,
            static_cast<uintptr_t>(lookahead.bytes)};
  }

  bool RunTile(int64_t count) {
    if (program_.folds_in_place) {
      FoldInPlace(count);
      const int input = program_.loads[0].operand;
      for (const TileProgram::Store& store : stores_) {
        for (int64_t strand = 0; strand < strands_; ++strand)
          Store(store, At(input) + strand * operands_[input].gap * store.element_bytes, count,
                strand);
      }
      return true;
    }
    if (program_.stream != nullptr) CutAtLines(count);
    for (const TileProgram::Load& load : program_.loads) LoadTile(load, count);
    for (const TileProgram::Outlet& outlet : program_.outlets)
      values_[outlet.place] = At(outlet.operand);
    for (const TileProgram::Store& store : stores_) {
      if (!store.direct || stream_) continue;
      const bool whole = count % kStrip == 0 && head_ == 0;
      values_[store.value] = whole ? At(store.operand) : Register(store.value);
    }
    if (!Compute(program_.uniforms, kStrip) || !Compute(program_.computes, count)) return false;
    for (const TileProgram::Store& store : stores_) Store(store, values_[store.value], count, 0);
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.fold != nullptr) Fold(r, values_[r.value], count, {}, 0);
    }
    return true;
  }

  // `tile` belongs to the strand given.
  void Store(const TileProgram::Store& store, const std::byte* tile, int64_t count,
             int64_t strand) {
    std::byte* destination =
        At(store.operand) + strand * operands_[store.operand].gap * store.element_bytes;
    if (stream_) {
      program_.stream(tile, count * store.element_bytes, destination, PrefetchOf(store.lookahead));
    } else if (destination != tile) {
      std::memcpy(destination, tile, count * store.element_bytes);
    }
  }

  // From the offset and not the address, since it changes the order of a chain's sums.
  void CutAtLines(int64_t count) {
    head_ = std::min(count, -operands_[program_.stored[0]].offset & (program_.line_length - 1));
    tail_ = (count - head_) & (program_.line_length - 1);
    if (head_ + tail_ == 0) return;
    // A line that two tiles share is stored through the cache, and would hold up the stores after
    // it.
    for (int output : stored_)
      __builtin_prefetch(At(output) + 2 * count * operands_[output].element_bytes);
  }

  // All strands at once, but at the tensor's end, where there is nothing to read past a tile.
  void FoldInPlace(int64_t count) {
    const TileProgram::Load& load = program_.loads[0];
    const Operand& input = operands_[load.operand];
    const std::byte* tile = At(load.operand);
    if (input.offset + (strands_ - 1) * input.gap + count + kFoldSlack <= load.end) {
      for (const TileProgram::Reduction& r : program_.reductions)
        Fold(r, tile, count, {strands_, input.gap, 0, program_.fold_lookahead}, 0);
      return;
    }
    for (int64_t strand = 0; strand < strands_; ++strand, tile += input.gap * load.element_bytes) {
      const std::byte* safe = tile;
      if (strand + 1 == strands_)
        safe = static_cast<std::byte*>(
            std::memcpy(Register(load.value), tile, count * load.element_bytes));
      for (const TileProgram::Reduction& r : program_.reductions) Fold(r, safe, count, {}, strand);
    }
  }

  // `tile` belongs to the strand `first`.
  void Fold(const TileProgram::Reduction& r, const std::byte* tile, int64_t count, Strands strands,
            int64_t first) {
    if (r.unstack != nullptr)
      return r.fold(tile, count, Elementwise(), strands, workspace_ + r.stack_offset);
    const Operand& output = operands_[r.operand];
    const int64_t gap_bytes = output.gap * output.element_bytes;
    std::byte* destination = At(r.operand) + first * gap_bytes;
    strands.sum_gap = output.gap;
    if (r.points_in_tile == 0) return r.fold(tile, count, r.folding, strands, destination);
    const int64_t results = count / r.points_in_tile;
    if (r.short_sum != nullptr)
      return r.short_sum(tile, results, r.points_in_tile, strands, destination);
    std::byte* sums = workspace_ + r.sums_offset;
    strands.sum_gap = RoundUp(results, kFoldSlack);
    for (int64_t s = 0; s < strands.count; ++s) {
      for (int64_t at = 0; at < results * output.element_bytes; at += kLine)
        __builtin_prefetch(destination + s * gap_bytes + results * output.element_bytes + at);
    }
    ResetSums(r.op, r.dtype, strands.count * strands.sum_gap, sums);
    r.fold(tile, count, r.folding, strands, sums);
    for (int64_t s = 0; s < strands.count; ++s)
      r.round(sums + s * strands.sum_gap * 8, results, r.divisor, destination + s * gap_bytes);
  }

  // Then another task may be writing what lies past a tile.
  bool Overwritten(const Operand& input) const {
    return std::ranges::any_of(stored_,
                               [&](int output) { return operands_[output].base == input.base; });
  }

  [[gnu::always_inline]] void LoadTile(const TileProgram::Load& load, int64_t count) {
    using Mode = TileProgram::Load::Mode;
    Operand& input = operands_[load.operand];
    if (load.mode == Mode::kInPlace) {
      // Loops read past a tile, and at the tensor's end that is not all there.
      const int64_t reach =
          head_ + tail_ != 0 || load.folded ? count + kStrip : RoundUp(count, kStrip);
      const bool inside =
          input.offset + reach <= load.end && (reach == count || !Overwritten(input));
      values_[load.value] = inside ? At(load.operand) : Register(load.value);
      if (inside) return;
    }
    count = load.mode == Mode::kUniform ? kStrip : std::min(count, load.most);
    if (input.offset != input.held_offset || count > input.held_count) GatherTile(load, count);
  }

  // Out of line, so that LoadTile is small enough to inline.
  [[gnu::noinline]] void GatherTile(const TileProgram::Load& load, int64_t count) {
    using Mode = TileProgram::Load::Mode;
    Operand& input = operands_[load.operand];
    input.held_offset = input.offset;
    input.held_count = count;
    if (load.mode != Mode::kIota)
      return load.gather(At(load.operand), (load.end - input.offset) * load.element_bytes,
                         load.runs, count, values_[load.value]);
    auto* out = reinterpret_cast<int64_t*>(values_[load.value]);
    const int64_t length = load.runs.length == 0 ? count : load.runs.length;
    for (int64_t run = 0; run * length < count; ++run) {
      for (int64_t i = 0; i < length; ++i)
        *out++ = input.offset + load.runs.starts[run] + i * load.runs.stride;
    }
  }

  [[gnu::always_inline]] void RunChain(const Chain& chain, int64_t count) {
    std::byte* const* values = values_.data();
    if (!chain.exact) return chain.function(chain, values, 0, RoundUp(count, kStrip), false);
    if (head_ != 0) chain.function(chain, values, 0, head_, false);
    chain.function(chain, values, head_, count - tail_, stream_);
    if (tail_ != 0) chain.function(chain, values, count - tail_, count, false);
  }

  [[gnu::always_inline]] bool Compute(const std::vector<TileProgram::Compute>& computes,
                                      int64_t count) {
    std::byte* const* values = values_.data();
    for (const TileProgram::Compute& compute : computes) {
      if (const Chain& chain = compute.chain; chain.function != nullptr) {
        RunChain(chain, count);
        continue;
      }
      if (compute.step.function(compute.step, values, count, PrefetchOf(compute.lookahead)))
        continue;
      fault_ = compute.fault;
      return false;
    }
    return true;
  }

  // To the output, or to this box's split of the partial sums.
  void WriteSums(const TileProgram::Reduction& reduction) {
    if (reduction.points_in_tile != 0) return;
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
    const bool partial = reduction.splits > 1;
    const int64_t bytes = partial ? 8 : ElementBytes(output.dtype);
    std::byte* base = partial
                          ? launch_.scratch + reduction.scratch_offset + split * reduction.pitch * 8
                          : launch_.slots[output.slot];
    base += Dot(origin_, output.strides) * bytes;
    for (int64_t run = 0, count = ElementCount(runs); run < count; ++run) {
      reduction.round(workspace_ + reduction.sums_offset + run * length * 8, length,
                      partial ? 1 : reduction.divisor,
                      base + OffsetOf(run, runs, output.strides) * bytes);
    }
  }

  const TileProgram& program_;
  const Tiling tiling_;
  const Launch& launch_;
  std::byte* const workspace_;
  Shape origin_, extents_;
  absl::InlinedVector<Operand, 12> operand_storage_;
  absl::InlinedVector<std::byte*, 32> value_storage_;
  // Indexing these takes no branch.
  const std::span<Operand> operands_{operand_storage_};
  const std::span<std::byte*> values_{value_storage_};
  absl::InlinedVector<Operand*, 12> moving_;  // Along a row.
  absl::InlinedVector<Shape, 2> sum_strides_;
  // The program's, or none if its optional copy is left out.
  std::span<const TileProgram::Store> stores_ = program_.stores;
  std::span<const int> stored_ = program_.stored;
  int64_t strands_ = 1;
  int64_t turns_ = 1;  // The calls to RunTile that cover the strands.
  bool stream_ = false;
  int64_t head_ = 0, tail_ = 0;  // With a stream: the tile's elements outside its whole lines.
  Fault fault_{};
};

}  // namespace

std::optional<Fault> RunBox(const TileProgram& program, int64_t task, const Launch& launch) {
  return BoxRunner(program, task, launch).Run();
}

}  // namespace fanfold::kernels::cpu
