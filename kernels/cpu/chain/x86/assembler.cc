#include "kernels/cpu/chain/x86/assembler.h"

#include "absl/base/config.h"

// ThreadSanitizer cannot see into machine code.
#if defined(__x86_64__) && !defined(ABSL_HAVE_THREAD_SANITIZER)

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "kernels/core/shape.h"
#include "kernels/cpu/chain/x86/vector_writer.h"
#include "kernels/cpu/simd/simd.h"

namespace fanfold::kernels::cpu {
namespace {

// Writes a Chain::Function that takes a group of two vectors at a time through the instructions.
//
// Vectors 6-13 and, with AVX-512, 16-31 hold strips, and vector 14 holds 1.0. k2 and k3 mask a
// short group. rsi points to the table of places. rdx is the position in the tile, r9 the position
// within the period, and rcx the end. rax and r8 are temporaries. The other general registers hold
// pointers to places.
class Assembler : VectorWriter {
  using Place = ChainInstruction::Place;

  enum class Group : uint8_t { kWhole, kStreamed, kShort };

 public:
  Assembler(const Chain& chain, bool wide, std::span<uint8_t> memory)
      : VectorWriter(chain.dtype, wide, memory),
        chain_(chain),
        length_(2 * bytes_ / (single_ ? 4 : 8)) {
    for (const ChainInstruction& instruction : chain.instructions) {
      for (const Place place : {instruction.load_before, instruction.place})
        last_reader_[place.index] = &instruction;
    }
  }

  // Returns the code's size.
  size_t Write() {
    InterpretOtherPowers();
    const std::array<Reg64, 6> preserved = {rbx, rbp, r12, r13, r14, r15};
    const size_t borrowed = std::max<size_t>(AssignPointers(), 2) - 2;
    for (size_t i = 0; i < borrowed; ++i) push(preserved[i]);
    for (const auto& [place, pointer] : pointers_) mov(pointer, ptr[rsi + 8 * place]);
    mov(rdi, reinterpret_cast<uintptr_t>(&kLiterals));
    vmovupd(Vector(14), Literal(kLiterals.one));
    for (int row : chain_.row_sums) StartRow(chain_.instructions[row + 1].place);

    Xbyak::Label rest, done;
    xor_(r9d, r9d);
    sub(rcx, length_);
    if (std::ranges::any_of(chain_.instructions, MayStream)) {
      Xbyak::Label cached;
      test(r8b, r8b);
      jz(cached);
      Loop(Group::kStreamed, rest);
      L(cached);
    }
    Loop(Group::kWhole, rest);
    L(rest);
    add(rcx, length_);
    sub(rcx, rdx);
    jz(done);
    if (wide_) MaskShortGroup();
    WriteGroup(Group::kShort);
    L(done);

    for (int row : chain_.row_sums) EndRow(&chain_.instructions[row]);
    vzeroupper();
    for (size_t i = borrowed; i-- > 0;) pop(preserved[i]);
    ret();
    return getSize();
  }

 private:
  static bool MayStream(const ChainInstruction& instruction) {
    return instruction.op >= Op::kStore && instruction.op <= Op::kStoreBool &&
           instruction.extra != 0;
  }

  // An exponent is known only when the chain runs. Unless each is 1, 2 or 3, this jumps to the
  // interpreter, whose arguments are still in place.
  void InterpretOtherPowers() {
    for (const ChainInstruction& instruction : chain_.instructions) {
      if (instruction.op != Op::kCall) continue;
      Xbyak::Label known;
      mov(rax, ptr[rsi + 8 * instruction.place.index]);
      for (const float exponent : {2.0F, 3.0F, 1.0F}) JumpIfEqual(rax, exponent, known);
      mov(rax, reinterpret_cast<uintptr_t>(chain_.function));
      jmp(rax);
      L(known);
    }
  }

  void JumpIfEqual(const RegExp& at, float number, const Xbyak::Label& target) {
    cmp(dword[at], std::bit_cast<uint32_t>(number));
    je(target);
  }

  void Power(Place exponent) {
    Xbyak::Label square, done;
    const RegExp at = At(exponent);
    JumpIfEqual(at, 2, square);
    JumpIfEqual(at, 1, done);
    for (int k = 0; k < 2; ++k) Cube(Running(k));
    jmp(done);
    L(square);
    for (int k = 0; k < 2; ++k) Unary(Op::kSquare, Running(k));
    L(done);
  }

  void MaskShortGroup() {
    mov(eax, -1);
    bzhi(eax, eax, ecx);
    kmovd(k2, eax);
    kshiftrd(k3, k2, length_ / 2);
  }
  const Xbyak::Opmask& ShortMask(int k) const { return k == 0 ? k2 : k3; }

  // Tensors get the registers first, since most strips are never in memory.
  size_t AssignPointers() {
    const std::array<Reg64, 8> registers = {r10, r11, rbx, rbp, r12, r13, r14, r15};
    for (const bool moving : {true, false}) {
      for (const ChainInstruction& instruction : chain_.instructions) {
        for (const Place place : {instruction.load_before, instruction.place}) {
          const auto saves = [&](const ChainInstruction& other) {
            return other.save_after.index == place.index;
          };
          if (place.index != ChainInstruction::kNowhere && (place.scale != 0) == moving &&
              instruction.op != Op::kAddToRow && std::ranges::none_of(chain_.instructions, saves) &&
              pointers_.size() < registers.size()) {
            pointers_.try_emplace(place.index, registers[pointers_.size()]);
          }
        }
      }
    }
    return pointers_.size();
  }

  // Returns the address of a place's current group. The address may use rax, so it is valid only
  // until the next call.
  RegExp At(Place place) {
    const auto held = pointers_.find(place.index);
    if (held == pointers_.end()) mov(rax, ptr[rsi + 8 * place.index]);
    const Reg64 base = held == pointers_.end() ? rax : held->second;
    return place.scale == 0 ? RegExp(base) : base + (place.wraps ? r9 : rdx) * place.scale;
  }

  // Calls use(k, x) with each vector at a place of the chain's own dtype.
  template <typename Use>
  void ForEachVector(Place place, Use use) {
    if (const auto held = strips_.find(place.index); held != strips_.end()) {
      for (int k = 0; k < 2; ++k) use(k, Vector(held->second + k));
      return;
    }
    const RegExp at = At(place);
    if (place.broadcast) Broadcast(Temporary(3), ptr[at]);
    for (int k = 0; k < 2; ++k)
      place.broadcast ? use(k, Temporary(3)) : use(k, ptr[at + bytes_ * k]);
  }

  // Assigns two vector registers to a strip. The strip stays in memory if none are free.
  void HoldStrip(Place strip) {
    for (int first = 6; first < (wide_ ? 32 : 14); first += first == 12 ? 4 : 2) {
      if (std::ranges::none_of(strips_, [&](const auto& held) { return held.second == first; })) {
        strips_[strip.index] = first;
        return;
      }
    }
  }

  void Loop(Group group, const Xbyak::Label& exit) {
    Xbyak::Label again;
    cmp(rdx, rcx);
    jg(exit);
    nop(-getSize() % 32);
    L(again);
    WriteGroup(group);
    if (chain_.period != 0) {
      xor_(eax, eax);
      add(r9, length_);
      cmp(r9, chain_.period);
      cmove(r9, rax);
    }
    add(rdx, length_);
    cmp(rdx, rcx);
    jle(again);
    jmp(exit);
  }

  // In a short group, rcx is the number of elements that belong to the tile.
  void WriteGroup(Group group) {
    group_ = group;
    for (const auto& [place, distance] : chain_.prefetched) {
      if (!std::in_range<int32_t>(2 * distance)) continue;
      const RegExp at = At(place) + distance;
      for (int line = 0; line < length_ * place.scale; line += kCacheLine)
        prefetcht0(ptr[at + line]);
    }
    const std::map<uint16_t, int> rows = strips_;
    for (const ChainInstruction* instruction = chain_.instructions.data();
         instruction != std::to_address(chain_.instructions.end()); ++instruction) {
      if (instruction->load_before.index != ChainInstruction::kNowhere)
        Load(Op::kLoad, instruction->load_before);
      const Op op = instruction->op;
      instruction = WriteInstruction(instruction);
      if (op == Op::kNeg) {
        widened_ = -widened_;
      } else if (op != Op::kAddToRow && op != Op::kAddToColumns) {
        widened_ = 0;
      }
      std::erase_if(strips_, [&](const auto& held) {
        return !rows.contains(held.first) && last_reader_[held.first] <= instruction;
      });
      if (instruction->save_after.index == ChainInstruction::kNowhere) continue;
      HoldStrip(instruction->save_after);
      ForEachVector(instruction->save_after,
                    [&](int k, const Operand& x) { MoveVector(x, Running(k)); });
    }
    strips_ = rows;
  }

  // Returns the last chain instruction that it consumed.
  const ChainInstruction* WriteInstruction(const ChainInstruction* instruction) {
    const Op op = instruction->op;
    if (op <= Op::kLoadBool) {
      Load(op, instruction->place);
    } else if (op == Op::kAddToRow || op == Op::kAddToColumns) {
      AddToSums(op == Op::kAddToRow ? ++instruction : instruction);
    } else if (op <= Op::kStoreBool) {
      Store(*instruction);
    } else if (op == Op::kCall) {
      Power(instruction->place);
    } else if (op < Op::kCall) {
      for (int k = 0; k < 2; ++k) Unary(op, Running(k));
    } else if (op <= Op::kZeroWhere) {
      ForEachVector(instruction->place,
                    [&](int k, const Operand& x) { Binary(op, Running(k), x); });
    } else if (op == Op::kSelect) {
      ForEachVector(instruction[1].place,
                    [&](int k, const Operand& no) { vmovups(Temporary(k), no); });
      ForEachVector(instruction++->place,
                    [&](int k, const Operand& yes) { Select(Running(k), yes, Temporary(k)); });
    } else {
      AddN({instruction, instruction->extra + size_t{1}});
      instruction += instruction->extra;
    }
    return instruction;
  }

  void Load(Op op, Place place) {
    widened_ = 0;
    if (op != Op::kLoad) return LoadConverted(op, At(place));
    ForEachVector(place, [&](int k, const Operand& x) { vmovups(Running(k), x); });
  }

  void AddN(std::span<const ChainInstruction> addends) {
    for (int i = 0; i < 4; ++i) vxorps(Temporary(i), Temporary(i), Temporary(i));
    for (const ChainInstruction& addend : addends) {
      ForEachVector(addend.place, [&](int k, const Operand& x) {
        if (!single_) return vaddpd(Temporary(k), Temporary(k), x);
        for (int part = 0; part < 2; ++part) {
          Widen(Spare(), x, part);
          vfmadd231pd(Temporary(2 * k + part), Spare(), Vector(14));
        }
      });
    }
    for (int k = 0; k < 2; ++k) {
      single_ ? NarrowPair(Running(k), Temporary(2 * k), Temporary(2 * k + 1))
              : vmovaps(Running(k), Temporary(k));
    }
  }

  // Leaves the running value in the temporaries as float64, with zeros past a short group's end.
  void WidenRunning() {
    if (group_ == Group::kShort && !wide_) imul(r8, rcx, single_ ? -4 : -8);
    for (int k = 0; k < 2; ++k) {
      const Xmm kept = group_ == Group::kShort ? Spare() : Running(k);
      if (group_ == Group::kShort && wide_) {
        single_ ? vmovaps(kept | ShortMask(k) | T_z, Running(k))
                : vmovapd(kept | ShortMask(k) | T_z, Running(k));
      } else if (group_ == Group::kShort) {
        vandps(kept, Running(k), Literal(kLiterals.zeros, r8 + 32 * k));
      }
      if (!single_) vmovaps(Temporary(k), kept);
      for (int part = 0; single_ && part < 2; ++part) Widen(Temporary(2 * k + part), kept, part);
    }
    widened_ = 1;
  }

  // As in FmaAdder, multiplying by 1 keeps the additions off the units that convert.
  void AddToSums(const ChainInstruction* instruction) {
    if (widened_ == 0) WidenRunning();
    const auto add = [&](const Operand& sum, int i) {
      const Xmm total = sum.isMEM() ? Spare() : Vector(sum.getIdx());
      if (sum.isMEM()) vmovupd(total, sum);
      widened_ > 0 ? vfmadd231pd(total, Temporary(i), Vector(14))
                   : vfnmadd231pd(total, Temporary(i), Vector(14));
      if (sum.isMEM()) MoveVector(sum, total);
    };
    if (instruction->op == Op::kAddToColumns) {
      const RegExp at = At(instruction->place);
      for (int i = 0; i < (single_ ? 4 : 2); ++i) add(ptr[at + bytes_ * i], i);
      return;
    }
    for (int i = 0; i < (single_ ? 4 : 2); i += 2)
      ForEachVector(instruction->place, [&](int k, const Operand& sum) { add(sum, i + k); });
  }

  void StartRow(Place strip) {
    HoldStrip(strip);
    vxorps(ymm0, ymm0, ymm0);
    ForEachVector(strip, [&](int /*k*/, const Operand& sum) { MoveVector(sum, Running(0)); });
  }

  void EndRow(const ChainInstruction* instruction) {
    ForEachVector(instruction[1].place,
                  [&](int k, const Operand& sum) { vmovupd(Vector(k), sum); });
    if (wide_) {
      vaddpd(zmm0, zmm0, zmm1);
      ExtractUpper(zmm1, zmm0);
    }
    vaddpd(ymm0, ymm0, ymm1);
    vextractf128(xmm1, ymm0, 1);
    vaddpd(xmm0, xmm0, xmm1);
    vhaddpd(xmm0, xmm0, xmm0);
    const Address total = ptr[At(instruction->place)];
    vaddsd(xmm0, xmm0, total);
    vmovsd(total, xmm0);
  }

  void StoreMasked(Place place, std::span<const Xmm> vectors) {
    const RegExp at = At(place);
    for (int k = 0; k < 2; ++k) {
      const Address to = ptr[at + vectors[k].getBit() / 8 * k] | ShortMask(k);
      if (place.scale == 1) vmovdqu8(to, vectors[k]);
      if (place.scale == 2) vmovdqu16(to, vectors[k]);
      if (place.scale == 4) vmovdqu32(to, vectors[k]);
      if (place.scale == 8) vmovdqu64(to, vectors[k]);
    }
  }

  void Store(const ChainInstruction& instruction) {
    const std::vector<Xmm> vectors = Narrow(instruction.op);
    if (group_ == Group::kShort && wide_) return StoreMasked(instruction.place, vectors);
    // With AVX2, a short group is staged in the red zone, the 128 bytes below the stack pointer.
    const RegExp staging = rsp - 64;
    RegExp at = group_ == Group::kShort ? staging : At(instruction.place);
    for (const Xmm& vector : vectors) {
      const bool streams = group_ == Group::kStreamed && MayStream(instruction);
      streams ? vmovntps(ptr[at], vector) : vmovups(ptr[at], vector);
      at = at + vector.getBit() / 8;
    }
    if (group_ != Group::kShort) return;
    lea(rax, ptr[At(instruction.place)]);
    xor_(r8d, r8d);
    for (int elements = length_ / 2; elements > 0; elements /= 2) {
      Xbyak::Label skipped;
      test(cl, elements);
      jz(skipped);
      Copy(ptr[staging + r8], ptr[rax + r8], elements * instruction.place.scale);
      add(r8d, elements * instruction.place.scale);
      L(skipped);
    }
  }

  const Chain& chain_;
  const int length_;                                         // The elements in a group.
  std::map<uint16_t, const ChainInstruction*> last_reader_;  // By place.
  std::map<uint16_t, Reg64> pointers_;                       // By place.
  std::map<uint16_t, int> strips_;  // By place: the first of its two registers.
  Group group_ = Group::kWhole;
  // If this is 1 or -1, the temporaries times it are the running value in float64.
  int widened_ = 0;
};

// The interpreter keeps the chains that spend their time in a function's own loop, and the rare
// float64 ones that meet 16-bit floats or store a bool.
bool HasInstructionsFor(const Chain& chain, bool wide) {
  const bool single = chain.dtype == DType::kFloat32;
  return std::ranges::all_of(chain.instructions, [&](const ChainInstruction& instruction) {
    using enum ChainInstruction::Op;
    const ChainInstruction::Op op = instruction.op;
    if (op == kExp || op == kTanh) return wide;
    if (op == kCall) return single && instruction.place.index != ChainInstruction::kNowhere;
    return single ||
           (op != kLoadFloat16 && op != kLoadBFloat16 && (op < kStoreFloat16 || op > kStoreBool));
  });
}

}  // namespace

bool CanAssemble() { return InstructionSet().starts_with("AVX"); }

void Assemble(Chain& chain) {
  const bool wide = InstructionSet() == "AVX-512";
  if (!CanAssemble() || !HasInstructionsFor(chain, wide)) return;
  constexpr size_t kMaxInstructionBytes = 2048;  // For all three kinds of group together.
  std::vector<uint8_t> code(kMaxInstructionBytes * (chain.instructions.size() + 1));
  const size_t size = Assembler(chain, wide, code).Write();

  // The pages are never writable and executable at once.
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return;
  std::shared_ptr<void> owner(pages, [size](void* mapped) { munmap(mapped, size); });
  std::memcpy(pages, code.data(), size);
  if (mprotect(pages, size, PROT_READ | PROT_EXEC) != 0) return;
  chain.function = reinterpret_cast<Chain::Function>(pages);
  chain.code = std::move(owner);
  chain.code_bytes = RoundUp(size, getpagesize());
}

}  // namespace fanfold::kernels::cpu

#else

bool fanfold::kernels::cpu::CanAssemble() { return false; }
void fanfold::kernels::cpu::Assemble(Chain& /*chain*/) {}

#endif
