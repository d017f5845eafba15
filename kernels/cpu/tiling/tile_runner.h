// Runs a tile program on one tile: its loads, loops, stores and reductions.

#ifndef FANFOLD_KERNELS_CPU_TILING_TILE_RUNNER_H_
#define FANFOLD_KERNELS_CPU_TILING_TILE_RUNNER_H_

#include <algorithm>
#include <cstring>

#include "kernels/common/arithmetic.h"
#include "kernels/cpu/tiling/tile_program.h"

namespace fanfold::kernels::cpu {

// The base of BoxRunner, which moves the operands from tile to tile.
class TileRunner {
 protected:
  // A tensor, or a reduction's accumulators.
  struct Operand {
    std::byte* base = nullptr;
    const int64_t* strides = nullptr;
    int64_t element_bytes = 0;
    int64_t offset = 0;  // The offset of the current tile, in elements.
    int64_t step = 0;    // The distance to the next tile of the row.
    int64_t gap = 0;     // The distance to the same tile of the next way.

    // The tile that an input's register holds, so that a repeating tile is gathered only once.
    int64_t held_offset = -1, held_count = 0;
  };

  // `workspace` is the thread's, and starts with the memory of kBoxSlot.
  TileRunner(const TileProgram& program, const Launch& launch, std::byte* workspace)
      : program_(program),
        workspace_(workspace + program.workspace_offset),
        operand_storage_(program.accesses.size()),
        value_storage_(program.register_offsets.size()) {
    for (size_t value = 0; value < values_.size(); ++value) values_[value] = Register(value);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Access& access = program.accesses[i];
      const int64_t bytes = ElementBytes(access.dtype);
      operands_[i] = {nullptr, access.strides.data(), bytes};
      if (access.slot == TileProgram::kBoxSlot)
        operands_[i].base = workspace + access.offset * bytes;
      if (access.slot >= 0) operands_[i].base = launch.At(access);
    }
    if (const auto& copy = program.optional_copy;
        copy && launch.slots[copy->from] == launch.slots[copy->to]) {
      stores_ = {};
      stored_ = {};
    }
    // An output that replaces an input is in the cache already, and gains nothing by streaming.
    stream_ = program.stream != nullptr && std::ranges::all_of(stored_, [&](int output) {
                const std::byte* base = operands_[output].base;
                return reinterpret_cast<uintptr_t>(base) % kCacheLine == 0 &&
                       std::ranges::count(operands_, base, &Operand::base) == 1;
              });
  }

  // Call this before the first tile. Like RunTile, it returns false after a fault.
  bool ComputeInvariants() {
    static const GatherLayout kRepeated{0, 0, {0}};
    for (const TileProgram::Constant& constant : program_.constants) {
      constant.fill(reinterpret_cast<const std::byte*>(&constant.element), 8, kRepeated, kStrip,
                    values_[constant.value]);
    }
    for (const TileProgram::Load& scalar : program_.scalars) GatherTile(scalar, kStrip);
    return Compute(program_.invariants, kStrip);
  }

  std::byte* Register(size_t value) const { return workspace_ + program_.register_offsets[value]; }

  std::byte* At(int operand) const {
    return operands_[operand].base + operands_[operand].offset * operands_[operand].element_bytes;
  }

  Prefetch PrefetchOf(const TileProgram::Lookahead& lookahead) const {
    if (lookahead.bytes == 0) return {reinterpret_cast<uintptr_t>(workspace_), 0};
    return {reinterpret_cast<uintptr_t>(At(lookahead.operand)) + lookahead.distance,
            static_cast<uintptr_t>(lookahead.bytes)};
  }

  bool RunTile(int64_t count) {
    if (program_.reduces_in_place) {
      ReduceInPlace(count);
      const int input = program_.loads[0].operand;
      for (const TileProgram::Store& store : stores_) {
        for (int64_t way = 0; way < ways_; ++way)
          Store(store, At(input) + way * operands_[input].gap * store.element_bytes, count, way);
      }
      return true;
    }
    if (program_.stream != nullptr) CutAtLines(count);
    for (const TileProgram::Load& load : program_.loads) LoadTile(load, count);
    for (const TileProgram::OutputPointer& pointer : program_.output_pointers)
      values_[pointer.place] = At(pointer.operand);
    for (const TileProgram::Store& store : stores_) {
      if (!store.direct || (stream_ && store.may_stream)) continue;
      const bool whole = count % kStrip == 0 && head_ == 0;
      values_[store.value] = whole ? At(store.operand) : Register(store.value);
    }
    if (!Compute(program_.uniforms, kStrip) || !Compute(program_.computes, count)) return false;
    for (const TileProgram::Store& store : stores_) Store(store, values_[store.value], count, 0);
    for (const TileProgram::Reduction& r : program_.reductions) {
      if (r.reduce != nullptr) Reduce(r, values_[r.value], count, {}, 0);
    }
    return true;
  }

  // After RunTile, runs up to `most` more tiles of the same size, one step apart along `axis`, and
  // returns how many. It only moves the chains' pointers, so it stops before a tile that would have
  // to be copied. Requires TileProgram::chains_only, and no streaming.
  int64_t RepeatTile(int axis, int64_t most, int64_t count) {
    absl::InlinedVector<std::pair<std::byte**, int64_t>, 16> pointers;
    const auto add = [&](int place, const Operand& operand) {
      if (operand.strides[axis] != 0)
        pointers.emplace_back(&values_[place], operand.strides[axis] * operand.element_bytes);
    };
    for (const TileProgram::Load& load : program_.loads) {
      const Operand& input = operands_[load.operand];
      if (input.strides[axis] == 0) continue;
      if (values_[load.value] != At(load.operand)) return 0;
      if (load.mode == TileProgram::Load::Mode::kInPlace)
        most = std::min(most,
                        (load.end - input.offset - RoundUp(count, kStrip)) / input.strides[axis]);
      add(load.value, input);
    }
    for (const TileProgram::OutputPointer& pointer : program_.output_pointers)
      add(pointer.place, operands_[pointer.operand]);
    for (int64_t i = 0; i < most; ++i) {
      for (const auto& [pointer, step] : std::span(pointers)) *pointer += step;
      for (const TileProgram::Compute& compute : program_.computes) RunChain(compute.chain, count);
    }
    return most;
  }

  // Writes `tile` to the output's current tile in the given way.
  void Store(const TileProgram::Store& store, const std::byte* tile, int64_t count, int64_t way) {
    std::byte* destination =
        At(store.operand) + way * operands_[store.operand].gap * store.element_bytes;
    if (store.scatter != nullptr) {
      store.scatter(tile, count, store.layout, destination);
    } else if (stream_ && store.may_stream) {
      program_.stream(tile, count * store.element_bytes, destination, PrefetchOf(store.lookahead));
    } else if (destination != tile) {
      std::memcpy(destination, tile, count * store.element_bytes);
    }
  }

  // Sets `head_` and `tail_`. They come from the offset and not the address, because they change
  // the order of a chain's sums.
  void CutAtLines(int64_t count) {
    head_ = std::min(count, -operands_[program_.stored[0]].offset & (program_.line_length - 1));
    tail_ = (count - head_) & (program_.line_length - 1);
    if (head_ + tail_ == 0) return;
    // A line that two tiles share is stored through the cache. Unless it is prefetched, it holds up
    // the stores after it.
    for (int output : stored_)
      __builtin_prefetch(At(output) + 2 * count * operands_[output].element_bytes);
  }

  // Reduces the tiles of all ways in one call. At the tensor's end, where nothing may be read past
  // a tile, it reduces them one by one, and the last from a copy.
  void ReduceInPlace(int64_t count) {
    const TileProgram::Load& load = program_.loads[0];
    const Operand& input = operands_[load.operand];
    const std::byte* tile = At(load.operand);
    if (input.offset + (ways_ - 1) * input.gap + count + kReduceOverrun <= load.end) {
      for (const TileProgram::Reduction& r : program_.reductions)
        Reduce(r, tile, count, {ways_, input.gap, 0, program_.reduce_lookahead}, 0);
      return;
    }
    for (int64_t way = 0; way < ways_; ++way, tile += input.gap * load.element_bytes) {
      const std::byte* safe = tile;
      if (way + 1 == ways_)
        safe = static_cast<std::byte*>(
            std::memcpy(Register(load.value), tile, count * load.element_bytes));
      for (const TileProgram::Reduction& r : program_.reductions) Reduce(r, safe, count, {}, way);
    }
  }

  // Reduces `tile`, which belongs to the way `first`, and any tiles that are interleaved with it.
  void Reduce(const TileProgram::Reduction& r, const std::byte* tile, int64_t count,
              Interleave interleave, int64_t first) {
    if (r.reduce_tile_sums != nullptr)
      return r.reduce(tile, count, ElementwiseLayout(), interleave,
                      workspace_ + r.tile_sums_offset);
    const Operand& output = operands_[r.operand];
    const int64_t gap_bytes = output.gap * output.element_bytes;
    std::byte* destination = At(r.operand) + first * gap_bytes;
    interleave.sum_gap = output.gap;
    if (r.points_in_tile == 0) return r.reduce(tile, count, r.layout, interleave, destination);
    const int64_t results = count / r.points_in_tile;
    if (r.short_sum != nullptr)
      return r.short_sum(tile, results, interleave, program_.streams_short_sums, destination);
    std::byte* sums = workspace_ + r.sums_offset;
    interleave.sum_gap = RoundUp(results, kReduceOverrun);
    for (int64_t s = 0; s < interleave.ways; ++s) {
      for (int64_t at = 0; at < results * output.element_bytes; at += kCacheLine)
        __builtin_prefetch(destination + s * gap_bytes + results * output.element_bytes + at);
    }
    ResetSums(r.op, r.dtype, interleave.ways * interleave.sum_gap, sums);
    r.reduce(tile, count, r.layout, interleave, sums);
    for (int64_t s = 0; s < interleave.ways; ++s)
      r.round(sums + s * interleave.sum_gap * 8, results, r.divisor, destination + s * gap_bytes);
  }

  // Whether an output replaces this input. If so, another task may be writing just past a tile.
  bool Overwritten(const Operand& input) const {
    return std::ranges::any_of(stored_,
                               [&](int output) { return operands_[output].base == input.base; });
  }

  [[gnu::always_inline]] void LoadTile(const TileProgram::Load& load, int64_t count) {
    using Mode = TileProgram::Load::Mode;
    Operand& input = operands_[load.operand];
    if (load.mode == Mode::kBroadcast) {
      values_[load.value] = At(load.operand);
      return;
    }
    if (load.mode == Mode::kInPlace) {
      // Loops read past a tile, so the tile is copied where that would leave the tensor.
      const int64_t reach =
          head_ + tail_ != 0 || load.reduced ? count + kStrip : RoundUp(count, kStrip);
      const bool inside =
          input.offset + reach <= load.end && (reach == count || !Overwritten(input));
      values_[load.value] = inside ? At(load.operand) : Register(load.value);
      if (inside) return;
    }
    count = load.mode == Mode::kUniform ? kStrip : std::min(count, load.needed_count);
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
                         load.layout, count, values_[load.value]);
    auto* out = reinterpret_cast<int64_t*>(values_[load.value]);
    const int64_t length = load.layout.length == 0 ? count : load.layout.length;
    const int64_t stride = load.layout.stride;
    for (int64_t run = 0; run * length < count; ++run) {
      const int64_t first =
          program_.accesses[load.operand].offset + input.offset + load.layout.starts[run];
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; ++i) *out++ = first + i * stride;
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
      RecordFault(compute, count);
      return false;
    }
    return true;
  }

  // Records a step's fault. A failed index check leaves its operands unchanged from the bad index
  // on, so this can search for that index.
  [[gnu::noinline]] void RecordFault(const TileProgram::Compute& compute, int64_t count) {
    fault_ = compute.fault;
    if (fault_.index_check < 0) return;
    const Step& step = compute.step;
    const auto element = [&](int operand, int64_t i) {
      return reinterpret_cast<const int64_t*>(
          values_[step.operands[operand]])[step.advance[operand] != 0 ? i : 0];
    };
    for (int64_t i = 0; i < count && !fault_.bad_index; ++i) {
      if (const int64_t index = element(0, i);
          !InDomain<Primitive::kCheckIndex>(index, element(1, i)))
        fault_.bad_index = Fault::BadIndex{index, operands_[program_.points].offset + i};
    }
  }

  const TileProgram& program_;
  std::byte* const workspace_;
  absl::InlinedVector<Operand, 12> operand_storage_;
  absl::InlinedVector<std::byte*, 32> value_storage_;
  // Unlike an InlinedVector, a span is indexed without a branch.
  const std::span<Operand> operands_{operand_storage_};
  const std::span<std::byte*> values_{value_storage_};
  // The program's stores, or none if its optional copy is left out.
  std::span<const TileProgram::Store> stores_ = program_.stores;
  std::span<const int> stored_ = program_.stored;
  int64_t ways_ = 1;
  bool stream_ = false;

  // If stores stream, the tile's elements before and after its whole cache lines.
  int64_t head_ = 0, tail_ = 0;

  Fault fault_{};
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_TILING_TILE_RUNNER_H_
