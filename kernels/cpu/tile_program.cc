#include "kernels/cpu/tile_program.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/core/scalar.h"

namespace fanfold::kernels::cpu {
namespace {

// Small enough that memory stays busy while a tile is computed, and large enough to pay for a call.
constexpr int64_t kTileSize = 256;
constexpr int64_t kFoldedTileSize = 1024;

// A smaller output is left in the caches for whoever reads it next.
constexpr int64_t kSmallestStreamed = 32'000'000;

double CostOf(const Instruction& instruction) {
  using enum Primitive;
  const Primitive op = instruction.op;
  if (op == kPow || op == kFloorDiv || op == kFloorMod || !FailureOf(op, instruction.dtype).empty())
    return 64;
  if (op == kExp || op == kLog || op == kTanh) return 2.0 * ElementBytes(instruction.dtype);
  return op == kConstant ? 0 : std::max<double>(1, instruction.operands.size() / 2.0);
}

// A sum of bfloat16 widens as it loads, and needs no cast before it.
void SkipWidening(FusedKernel& kernel) {
  const auto adds_cast = [](const FusedKernel::Output& output) {
    return output.value == 1 &&
           (output.ending == Primitive::kSum || output.ending == Primitive::kMean);
  };
  if (kernel.code.size() != 2 || kernel.code[0].dtype != DType::kBFloat16 ||
      kernel.code[1].op != Primitive::kCast || !IsFloat(kernel.code[1].dtype) ||
      IsHalf(kernel.code[1].dtype) || !std::ranges::all_of(kernel.outputs, adds_cast)) {
    return;
  }
  kernel.code.pop_back();
  for (FusedKernel::Output& output : kernel.outputs) output.value = 0;
}

class TileLowering {
 public:
  explicit TileLowering(FusedKernel kernel) : kernel_(std::move(kernel)) {
    SkipWidening(kernel_);
    program_.folds_in_place =
        kernel_.code.size() == 1 && kernel_.code[0].op == Primitive::kLoad &&
        kernel_.inputs[kernel_.code[0].input].strides == DenseStrides(kernel_.extents) &&
        std::ranges::all_of(kernel_.outputs, &FusedKernel::Output::reduces);
    const bool wide_tiles = program_.folds_in_place && kernel_.code[0].dtype != DType::kFloat64;
    program_.extents = kernel_.extents;
    program_.grid = PlanGrid(kernel_, wide_tiles ? kFoldedTileSize : kTileSize);
    program_.accesses = kernel_.inputs;
    program_.stream = ChooseStream();
  }

  TileProgram Lower() && {
    for (int value = 0; value < kernel_.code.size(); ++value) AddValue(value);
    for (FusedKernel::Output& output : kernel_.outputs) {
      if (variation_[output.value] != Variation::kElement) output.value = Expand(output.value);
      program_.accesses.push_back(output.access);
      output.reduces() ? AddReduction(output) : AddStore(output);
      program_.cost_per_element += 1;
    }
    AssignRegisters();
    return std::move(program_);
  }

 private:
  // What a value differs by.
  enum class Variation : uint8_t { kNothing, kTile, kElement };

  const Tiling& tiling() const { return program_.grid.tiling; }
  int last_operand() const { return static_cast<int>(program_.accesses.size()) - 1; }

  int64_t Reserve(int64_t bytes) {
    return std::exchange(program_.workspace_bytes, program_.workspace_bytes + RoundUp(bytes, 64));
  }

  void AddValue(int value) {
    const Instruction& instruction = kernel_.code[value];
    if (instruction.op == Primitive::kConstant) {
      variation_.push_back(AddConstant(value));
    } else {
      variation_.push_back(IsLeaf(instruction.op) ? AddLoad(value)
                                                  : AddCompute(value, Variation::kNothing));
    }
    if (variation_.back() == Variation::kElement) program_.cost_per_element += CostOf(instruction);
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
                           tiling().RunsOf(kernel_.extents, input.strides, 8),
                           ChooseGather(bytes)};
    if (load.runs.length == 0 && load.runs.stride <= 1)
      load.mode = load.runs.stride == 0 ? Mode::kUniform : Mode::kInPlace;
    if (instruction.op == Primitive::kIota) load.mode = Mode::kIota;
    program_.loads.push_back(load);
    if (load.mode != Mode::kUniform) return Variation::kElement;
    return size == 1 ? Variation::kNothing : Variation::kTile;
  }

  Variation AddCompute(int value, Variation variation) {
    const Instruction& instruction = kernel_.code[value];
    Step step{ChooseStep(instruction.op, kernel_.code[instruction.operands.back()].dtype,
                         instruction.dtype),
              static_cast<uint16_t>(value)};
    for (int operand : instruction.operands) {
      step.operands[step.arity] = operand;
      step.advance[step.arity++] = variation_[operand] == Variation::kElement ? kStrip : 0;
      variation = std::max(variation, variation_[operand]);
    }
    const Fault fault{FailureOf(instruction.op, instruction.dtype), instruction.origin};
    (variation == Variation::kNothing ? program_.invariants : program_.computes)
        .push_back({step, variation != Variation::kElement, fault});
    return variation;
  }

  // A copy of a uniform value that fills the tile.
  int Expand(int value) {
    kernel_.code.push_back({Primitive::kCast, kernel_.code[value].dtype, {value}});
    const int copy = static_cast<int>(kernel_.code.size()) - 1;
    variation_.push_back(AddCompute(copy, Variation::kElement));
    return copy;
  }

  void AddStore(const FusedKernel::Output& output) {
    const int64_t bytes = ElementBytes(output.access.dtype);
    const bool taken =
        std::ranges::count(program_.stores, output.value, &TileProgram::Store::value) > 0;
    program_.stores.push_back({last_operand(), output.value, bytes,
                               !taken && !IsLeaf(kernel_.code[output.value].op),
                               OutputSize(kernel_, output) * bytes >= kSmallestStreamed});
  }

  void AddReduction(const FusedKernel::Output& output) {
    const DType dtype = kernel_.code[output.value].dtype;
    TileProgram::Reduction reduction{last_operand(), output.value, output.ending,
                                     output.access.dtype};
    reduction.size = OutputSize(kernel_, output);
    reduction.splits = program_.grid.Splits(output);
    if (output.ending == Primitive::kMean) {
      const int64_t count = ElementCount(kernel_.extents) / reduction.size;
      reduction.divisor = static_cast<double>(count);
    }
    // Within a tile, a box's accumulators are laid out as the output is.
    reduction.runs = tiling().RunsOf(kernel_.extents, output.access.strides, 1);
    reduction.fold = ChooseFold(output.ending, dtype, reduction.runs);
    reduction.round = ChooseRound(reduction.splits > 1 ? WideDType(dtype) : reduction.dtype);
    reduction.sums_offset = Reserve(8 * program_.grid.Footprint(output));
    if (StacksTiles(kernel_, tiling(), output)) {
      reduction.fold = ChooseFold(output.ending, dtype, Contiguous());
      reduction.unstack = ChooseFold(output.ending, WideDType(dtype), reduction.runs);
      reduction.stack_offset = Reserve(8 * tiling().size());
    }
    if (reduction.splits > 1) {
      reduction.scratch_offset = program_.scratch_bytes;
      program_.scratch_bytes =
          AddBytes(program_.scratch_bytes, RoundUp(8 * reduction.splits * reduction.size, 64));
    }
    program_.reductions.push_back(std::move(reduction));
  }

  // Leaves and uniform values keep their registers from tile to tile. The rest pass theirs on after
  // their last use, so that few lines of L1 are in play.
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
        free[ElementBytes(code[operand].dtype)].push_back(program_.registers[operand]);
      }
      const int64_t bytes = ElementBytes(code[value].dtype);
      if (shared(value) && !free[bytes].empty()) {
        program_.registers.push_back(free[bytes].back());
        free[bytes].pop_back();
      } else {
        const int64_t size = variation_[value] == Variation::kElement
                                 ? RoundUp(tiling().size(), kStrip) + kStrip
                                 : kStrip;
        program_.registers.push_back(Reserve(size * bytes));
      }
    }
  }

  FusedKernel kernel_;
  std::vector<Variation> variation_;
  TileProgram program_;
};

}  // namespace

TileProgram LowerToTiles(FusedKernel kernel) { return TileLowering(std::move(kernel)).Lower(); }

}  // namespace fanfold::kernels::cpu
