#include "kernels/cpu/tiling/lower.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/core/scalar.h"
#include "kernels/cpu/chain/chain_writer.h"
#include "kernels/cpu/chain/x86/assembler.h"
#include "kernels/cpu/tiling/prefetch_plan.h"
#include "kernels/cpu/tiling/rewrite.h"
#include "kernels/cpu/tiling/row_stages.h"
#include "kernels/cpu/tiling/wrap_repeats.h"

namespace fanfold::kernels::cpu {
namespace {

// A kernel with fewer points spends its time elsewhere, so its chains are not worth a page of code.
constexpr int64_t kMinAssembledPoints = 512;

// Returns a tile size that is large enough to pay for the calls, and small enough that the
// registers in use fit in L1. Each step fills a register, while a chain on long rows fills none.
int64_t TileSize(const FusedKernel& kernel) {
  if (IsPureReduction(kernel)) {
    // Reducing rows keeps nothing in L1, so their tiles may be larger. Those of float64 may not,
    // since a lane may take only so many consecutive additions.
    const bool rows = std::ranges::all_of(kernel.outputs, [](const FusedKernel::Output& output) {
      return !output.reduces() || output.access.strides.back() == 0;
    });
    return rows && kernel.code[0].dtype != DType::kFloat64
               ? std::clamp<int64_t>(kernel.extents.back(), 1024, 2048)
               : 1024;
  }
  std::vector<bool> varies;
  bool steps = false, wide = false;
  for (const Instruction& instruction : kernel.code) {
    const bool loads = IsLeaf(instruction.op) && instruction.op != Primitive::kConstant;
    varies.push_back(
        loads ? std::ranges::max(kernel.inputs[instruction.input].strides) > 0
              : std::ranges::any_of(instruction.operands, [&](int i) { return varies[i]; }));
    if (!varies.back()) continue;
    steps =
        steps || (!loads && !ChainDType(kernel, instruction, varies[instruction.operands.back()]));
    wide = wide || ElementBytes(instruction.dtype) == 8;
  }
  const int64_t size = steps ? 512 : std::clamp<int64_t>(kernel.extents.back(), 1024, 2048);
  return wide ? size / 2 : size;
}

double WidthOf(DType dtype) { return ElementBytes(dtype) == 8 ? 2 : 1; }

double CostOf(const Instruction& instruction) {
  using enum Primitive;
  const Primitive op = instruction.op;
  if (op == kPow || op == kSin || op == kCos || op == kErf ||
      !FailureOf(op, instruction.dtype).empty())
    return 64;
  if (op == kDiv || op == kSqrt) return 2 * WidthOf(instruction.dtype);
  if (op == kFloorDiv || op == kFloorMod || op == kRandom || IsTranscendental(op))
    return 2.0 * ElementBytes(instruction.dtype);
  return op == kConstant
             ? 0
             : WidthOf(instruction.dtype) * std::max<double>(1, instruction.operands.size() / 2.0);
}

class TileLowering {
 public:
  TileLowering(FusedKernel kernel, Grid grid) : kernel_(std::move(kernel)) {
    program_.reduces_in_place = IsPureReduction(kernel_);
    program_.extents = kernel_.extents;
    program_.grid = std::move(grid);
    program_.accesses = kernel_.inputs;
    tile_ = tiling().Extents(kernel_.extents);
  }

  // The program does not prefetch yet. With `slices`, boxes that cost too much are cut up.
  TileProgram Lower(bool slices) && {
    for (int value = 0; value < kernel_.code.size(); ++value) AddValue(value);
    for (FusedKernel::Output& output : kernel_.outputs) {
      if (variation_[output.value] != Variation::kElement ||
          (!slices && SumsInputBesideOtherWork(output)))
        output.value = Expand(output.value);
      program_.cost_per_element += WidthOf(kernel_.code[output.value].dtype);
    }
    if (slices) SliceBoxes(program_.cost_per_element, program_.grid);
    AssignRegisters();
    for (const FusedKernel::Output& output : kernel_.outputs) {
      program_.accesses.push_back(output.access);
      output.reduces() ? AddReduction(output) : AddStore(output);
    }
    if (ChecksIndices(kernel_)) {
      program_.accesses.push_back({Access::kNoSlot, DType::kInt64, DenseStrides(kernel_.extents)});
      program_.points = last_operand();
    }
    ProtectReducedValues();
    AddComputes();
    for (TileProgram::Load& load : program_.loads) {
      if (load.mode == TileProgram::Load::Mode::kUniform && IsOnlyBroadcast(load.value))
        load.mode = TileProgram::Load::Mode::kBroadcast;
    }
    program_.chains_only =
        program_.uniforms.empty() && program_.stores.empty() &&
        std::ranges::all_of(program_.computes, [](const auto& c) { return c.chain.function; }) &&
        std::ranges::none_of(program_.reductions,
                             [](const auto& r) { return r.reduce || r.reduce_tile_sums; });
    return std::move(program_);
  }

 private:
  // How often a value changes: never, from tile to tile, or from element to element.
  enum class Variation : uint8_t { kNothing, kTile, kElement };

  const Tiling& tiling() const { return program_.grid.tiling; }
  int last_operand() const { return static_cast<int>(program_.accesses.size()) - 1; }

  int64_t Reserve(int64_t bytes) {
    return std::exchange(program_.workspace_bytes, program_.workspace_bytes + RoundUp(bytes, 64));
  }

  int NewPlace(int64_t offset) {
    program_.register_offsets.push_back(offset);
    return static_cast<int>(program_.register_offsets.size()) - 1;
  }

  int NewStrip() { return NewPlace(Reserve(8 * kStrip)); }

  int NewOutputPointer() {
    program_.output_pointers.push_back({last_operand(), NewPlace(0)});
    return program_.output_pointers.back().place;
  }

  std::optional<DType> ChainOf(int value) const {
    const Instruction& instruction = kernel_.code[value];
    if (!values_[value].varies || IsLeaf(instruction.op)) return std::nullopt;
    return ChainDType(kernel_, instruction, values_[instruction.operands.back()].varies);
  }

  // Whether every use of a value is by a chain instruction that reads one element of it.
  bool IsOnlyBroadcast(int value) const {
    int uses = 0;
    for (const TileProgram::Compute& compute : program_.computes) {
      for (const ChainInstruction& instruction : compute.chain.instructions) {
        for (const ChainInstruction::Place place : {instruction.load_before, instruction.place})
          uses += place.index == value && place.broadcast ? 1 : 0;
      }
    }
    return uses == values_[value].uses;
  }

  void AddValue(int value, Variation variation = Variation::kNothing) {
    const Instruction& instruction = kernel_.code[value];
    if (IsLeaf(instruction.op))
      variation = instruction.op == Primitive::kConstant ? AddConstant(value) : AddLoad(value);
    for (int operand : instruction.operands) {
      variation = std::max(variation, variation_[operand]);
      ++values_[operand].uses;
    }
    variation_.push_back(variation);
    values_.push_back({variation == Variation::kElement});
    if (values_.back().varies) program_.cost_per_element += CostOf(instruction);
    if (variation == Variation::kTile && !IsLeaf(instruction.op))
      program_.cost_per_element += CostOf(instruction) * kStrip / tiling().size();
  }

  Variation AddConstant(int value) {
    const Instruction& instruction = kernel_.code[value];
    TileProgram::Constant constant{value, 0, ChooseGather(ElementBytes(instruction.dtype))};
    VisitDType(instruction.dtype, [&]<typename T>(T) {
      const T element = IsFloat(instruction.dtype)
                            ? Convert<T>(std::bit_cast<double>(instruction.bits))
                            : Convert<T>(instruction.bits);
      std::memcpy(&constant.element, &element, sizeof(element));
    });
    program_.constants.push_back(constant);
    return Variation::kNothing;
  }

  Variation AddLoad(int value) {
    using Mode = TileProgram::Load::Mode;
    const Instruction& instruction = kernel_.code[value];
    const Access& input = kernel_.inputs[instruction.input];
    const int64_t bytes = ElementBytes(input.dtype);
    const int64_t size =
        1 + OffsetOf(ElementCount(kernel_.extents) - 1, kernel_.extents, input.strides);
    TileProgram::Load load{Mode::kGathered,
                           instruction.input,
                           value,
                           bytes,
                           size,
                           false,
                           GatherLayoutOf(tile_, tiling().Strides(input), bytes),
                           ChooseGather(bytes)};
    if (load.layout.length == 0 && load.layout.stride <= 1)
      load.mode = load.layout.stride == 0 ? Mode::kUniform : Mode::kInPlace;
    if (instruction.op == Primitive::kIota) load.mode = Mode::kIota;
    const bool scalar = load.mode == Mode::kUniform && size == 1;
    (scalar ? program_.scalars : program_.loads).push_back(load);
    if (scalar) return Variation::kNothing;
    return load.mode == Mode::kUniform ? Variation::kTile : Variation::kElement;
  }

  // In a row kernel, a chain does such a sum faster than a reducer does.
  bool SumsInputBesideOtherWork(const FusedKernel::Output& output) const {
    const Instruction& value = kernel_.code[output.value];
    return !program_.reduces_in_place && tile_.size() == 1 && value.op == Primitive::kLoad &&
           value.dtype == DType::kFloat32 &&
           (output.store_op == Primitive::kSum || output.store_op == Primitive::kMean);
  }

  // Adds a copy of a value that fills the whole tile, and returns the copy.
  int Expand(int value) {
    kernel_.code.push_back({Primitive::kCast, kernel_.code[value].dtype, {value}});
    const int copy = static_cast<int>(kernel_.code.size()) - 1;
    AddValue(copy, Variation::kElement);
    return copy;
  }

  void AddStep(int value, std::vector<TileProgram::Compute>& computes) const {
    const Instruction& instruction = kernel_.code[value];
    const DType from = kernel_.code[instruction.operands.back()].dtype;
    Step step{ChooseStep(instruction.op, from, instruction.dtype),
              ChooseFunction(instruction.op, from), static_cast<uint16_t>(value)};
    for (int operand : instruction.operands) {
      step.operands[step.arity] = operand;
      step.advance[step.arity++] = values_[operand].varies ? kStrip : 0;
    }
    computes.push_back({step, FaultOf(instruction)});
  }

  // Groups the code into chains and steps. Values that vary keep their order, since an output may
  // overwrite an input after that input's last use.
  void AddComputes() {
    std::vector<int> segment;
    const auto end_chain = [&] {
      if (segment.empty()) return;
      program_.computes.push_back(
          {.chain = WriteChain(kernel_, segment, values_, [&] { return NewStrip(); })});
      segment.clear();
    };
    for (int value = 0; value < kernel_.code.size(); ++value) {
      if (IsLeaf(kernel_.code[value].op)) continue;
      if (!values_[value].varies) {
        AddStep(value,
                variation_[value] == Variation::kTile ? program_.uniforms : program_.invariants);
        continue;
      }
      if (!segment.empty() && ChainOf(value) != ChainOf(segment[0])) end_chain();
      ChainOf(value) ? segment.push_back(value) : AddStep(value, program_.computes);
    }
    end_chain();
  }

  void AddStore(const FusedKernel::Output& output) {
    const bool in_tensor = output.access.slot != TileProgram::kBoxSlot;
    if (in_tensor) program_.stored.push_back(last_operand());
    const int64_t bytes = ElementBytes(output.access.dtype);
    TileProgram::Store store{last_operand(), output.value, bytes, false, in_tensor};
    GatherLayout layout = GatherLayoutOf(tile_, tiling().Strides(output.access), bytes);
    if (layout.length != 0 || layout.stride > 1) {
      store.scatter = ChooseScatter(bytes);
      store.layout = std::move(layout);
      ++values_[output.value].uses;
    } else if (const std::optional<DType> chain = ChainOf(output.value)) {
      ChainInstruction instruction =
          StoreInstruction(*chain, output.access.dtype, NewOutputPointer());
      instruction.extra = in_tensor ? 1 : 0;
      return values_[output.value].output_instructions.push_back(instruction);
    } else {
      store.direct =
          !IsLeaf(kernel_.code[output.value].op) &&
          std::ranges::count(program_.stores, output.value, &TileProgram::Store::value) == 0;
    }
    program_.stores.push_back(std::move(store));
  }

  // Adds the reduction to its value's chain, if that chain can do it. Returns whether it did.
  bool ReduceInChain(TileProgram::Reduction& reduction) {
    const bool uses_tile_sums = reduction.reduce_tile_sums != nullptr;
    if ((reduction.op != Primitive::kSum && reduction.op != Primitive::kMean) ||
        ChainOf(reduction.value) != kernel_.code[reduction.value].dtype ||
        reduction.points_in_tile != 0 || (!uses_tile_sums && reduction.layout.length != 0)) {
      return false;
    }
    const auto place = static_cast<uint16_t>(uses_tile_sums ? NewPlace(reduction.tile_sums_offset)
                                                            : NewOutputPointer());
    if (uses_tile_sums) reduction.tile_sums_place = place;
    std::vector<ChainInstruction>& output_instructions =
        values_[reduction.value].output_instructions;
    if (uses_tile_sums || !reduction.layout.rows) {
      output_instructions.push_back({ChainInstruction::Op::kAddToColumns, 0, {place, 8}});
    } else {
      output_instructions.push_back({ChainInstruction::Op::kAddToRow, 0, {place}});
      output_instructions.push_back(
          {ChainInstruction::Op::kAddToRow, 0, {static_cast<uint16_t>(NewStrip())}});
    }
    return true;
  }

  // A ReduceFunction reads past its tile. A register has room for that, but a tensor may not.
  void ProtectReducedValues() {
    for (const TileProgram::Reduction& reduction : program_.reductions) {
      for (TileProgram::Load& load : program_.loads) load.reduced |= load.value == reduction.value;
      for (TileProgram::Store& store : program_.stores)
        store.direct &= store.value != reduction.value;
    }
  }

  void AddReduction(const FusedKernel::Output& output) {
    const DType dtype = kernel_.code[output.value].dtype;
    TileProgram::Reduction reduction{last_operand(), output.value, output.store_op,
                                     output.access.dtype};
    reduction.size = OutputSize(kernel_, output);
    reduction.splits = program_.grid.Splits(output);
    reduction.partial = reduction.splits > 1 || program_.grid.Resumes(output);
    reduction.pitch = RoundUp(reduction.size, kReduceOverrun);
    const int64_t points = ElementCount(kernel_.extents) / reduction.size;
    if (output.store_op == Primitive::kMean) reduction.divisor = static_cast<double>(points);
    reduction.layout = ReductionLayoutOf(tile_, tiling().Strides(output.access));
    reduction.round = ChooseRound(reduction.partial ? WideDType(dtype) : reduction.dtype);
    int64_t accumulators = program_.grid.Footprint(output);
    if (CompletesInTile(kernel_, tiling(), output)) {
      reduction.points_in_tile = points;
      if (output.store_op == Primitive::kSum && dtype == reduction.dtype && reduction.layout.rows &&
          reduction.layout.length == points)
        reduction.short_sum = ChooseShortSum(dtype, points);
      accumulators = kInterleaveWays * RoundUp(tiling().size() / points, kReduceOverrun);
    }
    reduction.sums_offset = Reserve(8 * (accumulators + kStrip));
    if (UsesTileSums(kernel_, tiling(), output)) {
      reduction.reduce_tile_sums = ChooseReduce(output.store_op, WideDType(dtype));
      reduction.tile_sums_extent = tiling().chunk;
      reduction.tile_sums_offset = Reserve(8 * (tiling().size() + kStrip));
    }
    if (!ReduceInChain(reduction)) {
      reduction.reduce = ChooseReduce(output.store_op, dtype);
      ++values_[output.value].uses;
    }
    program_.reductions.push_back(std::move(reduction));
  }

  // Leaves and uniform values keep their registers from tile to tile. Other values' registers are
  // reused after their last use, so that the workspace takes few lines of L1.
  void AssignRegisters() {
    const std::vector<Instruction>& code = kernel_.code;
    std::vector<size_t> last_use(code.size());
    for (size_t value = 0; value < code.size(); ++value) {
      for (int operand : code[value].operands) last_use[operand] = value;
    }
    for (const FusedKernel::Output& output : kernel_.outputs) last_use[output.value] = code.size();
    const auto shared = [&](size_t value) {
      return !IsLeaf(code[value].op) && variation_[value] == Variation::kElement;
    };
    std::array<std::vector<int64_t>, 9> free;  // By element size.
    for (size_t value = 0; value < code.size(); ++value) {
      for (int operand : code[value].operands) {
        if (!shared(operand) || last_use[operand] != value) continue;
        last_use[operand] = 0;
        free[ElementBytes(code[operand].dtype)].push_back(program_.register_offsets[operand]);
      }
      const int64_t bytes = ElementBytes(code[value].dtype);
      if (shared(value) && !free[bytes].empty()) {
        program_.register_offsets.push_back(free[bytes].back());
        free[bytes].pop_back();
      } else {
        const int64_t size = variation_[value] == Variation::kElement
                                 ? RoundUp(tiling().size(), kStrip) + 2 * kStrip
                                 : kStrip;
        program_.register_offsets.push_back(Reserve(size * bytes));
      }
    }
  }

  FusedKernel kernel_;
  Shape tile_;
  std::vector<ChainedValue> values_;
  std::vector<Variation> variation_;
  TileProgram program_;
};

}  // namespace

std::vector<TileProgram> LowerToTiles(FusedKernel kernel) {
  std::vector<TileProgram> programs;
  const int64_t traffic = TrafficBytes(kernel);
  if (IsRowKernel(kernel)) {
    const Grid grid = PlanRowGrid(kernel);
    RowStages split = SplitIntoStages(kernel, grid.box);
    int64_t workspace_bytes = split.box_bytes;
    for (FusedKernel& stage : split.stages) {
      DropCastBeforeSum(stage);
      Grid own = PlanStageGrid(stage, grid, TileSize(stage));
      programs.push_back(TileLowering(std::move(stage), std::move(own)).Lower(/*slices=*/false));
      programs.back().workspace_offset = workspace_bytes;
      workspace_bytes += programs.back().workspace_bytes;
    }
    PlanRowPrefetch(kernel, traffic, programs);
  } else {
    const std::optional<Executable::Copy> copy = StoreLoadedValue(kernel);
    DropCastBeforeSum(kernel);
    SumSlicesAsAddN(kernel);
    Grid grid = PlanGrid(kernel, TileSize(kernel));
    programs.push_back(TileLowering(std::move(kernel), std::move(grid)).Lower(/*slices=*/true));
    programs[0].optional_copy = copy;
    PlanPrefetch(traffic, programs[0]);
  }
  int64_t scratch_bytes = 0;
  for (TileProgram& program : programs) {
    for (TileProgram::Reduction& reduction : program.reductions) {
      if (!reduction.partial) continue;
      reduction.scratch_offset = scratch_bytes;
      scratch_bytes = AddBytes(scratch_bytes, RoundUp(8 * reduction.splits * reduction.pitch, 64));
    }
    program.scratch_bytes = scratch_bytes;
    WrapRepeats(program);
    ShrinkToFit(program);
    for (TileProgram::Compute& compute : program.computes) {
      if (compute.chain.function != nullptr && ElementCount(program.extents) >= kMinAssembledPoints)
        Assemble(compute.chain);
    }
  }
  return programs;
}

}  // namespace fanfold::kernels::cpu
