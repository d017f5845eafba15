#include "kernels/cpu/chain_assembler.h"

#ifdef __x86_64__

#include <sys/mman.h>
#include <xbyak/xbyak.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <utility>

#include "kernels/cpu/simd.h"

namespace fanfold::kernels::cpu {
namespace {

using Xbyak::Address;
using Xbyak::Operand;
using Xbyak::Reg64;
using Xbyak::RegExp;
using Xbyak::Xmm;
using Xbyak::Ymm;

template <typename T, size_t N = 32 / sizeof(T)>
constexpr std::array<T, N> Repeated(T value) {
  std::array<T, N> lanes{};
  lanes.fill(value);
  return lanes;
}

struct alignas(64) Literals {
  // A window over these two keeps the first so many bytes of a group.
  std::array<uint8_t, 64> ones = Repeated<uint8_t, 64>(0xFF), zeros{};

  std::array<uint32_t, 8> sign32 = Repeated(0x8000'0000U), magnitude32 = Repeated(~0x8000'0000U);
  std::array<uint64_t, 4> sign64 = Repeated<uint64_t>(1ULL << 63);
  std::array<uint64_t, 4> magnitude64 = Repeated<uint64_t>(~(1ULL << 63));
  std::array<double, 4> one = Repeated(1.0);
  std::array<uint32_t, 8> odd = Repeated(1U), half = Repeated(0x7FFFU),
                          quiet = Repeated(0x40'0000U);

  // A byte shuffle that puts each bfloat16 in the upper half of a lane.
  std::array<uint32_t, 8> spread = {0x0100'8080, 0x0302'8080, 0x0504'8080, 0x0706'8080,
                                    0x0908'8080, 0x0B0A'8080, 0x0D0C'8080, 0x0F0E'8080};
};
constexpr Literals kLiterals;

// Writes a Chain::Function that takes a group of two vectors at a time through the links.
//
// ymm0-1 are the running value, 2-5 temporaries, 6-13 strips, 14 is 1.0 and 15 a spare. rsi is the
// places, rdx the position, r9 that within the period, rcx the end and rdi the literals; rax and r8
// are temporaries, and the other general registers hold places.
class Assembler : Xbyak::CodeGenerator {
  using Op = Link::Op;
  using Place = Link::Place;

  enum class Group : uint8_t { kWhole, kStreamed, kShort };

  // The predicates of vcmpps. Only the last two hold for a NaN.
  enum Predicate : uint8_t { kEq = 0, kLt = 17, kLe = 18, kGe = 29, kGt = 30, kNaN = 3, kNe = 4 };

 public:
  Assembler(const Chain& chain, std::span<uint8_t> memory)
      : CodeGenerator(memory.size(), memory.data()),
        chain_(chain),
        single_(chain.dtype == DType::kFloat32),
        length_(single_ ? 16 : 8) {
    setDefaultJmpNEAR(true);
    for (const Link& link : chain.links) {
      for (const Place place : {link.load_before, link.place}) last_reader_[place.index] = &link;
    }
  }

  // Returns the code's size.
  size_t Write() {
    const std::array<Reg64, 6> preserved = {rbx, rbp, r12, r13, r14, r15};
    const size_t borrowed = std::max<size_t>(AssignPointers(), 2) - 2;
    for (size_t i = 0; i < borrowed; ++i) push(preserved[i]);
    for (const auto& [place, pointer] : pointers_) mov(pointer, ptr[rsi + 8 * place]);
    mov(rdi, reinterpret_cast<uintptr_t>(&kLiterals));
    vmovupd(ymm14, Literal(kLiterals.one));
    ForEachRowSum(chain_, [&](const Link* row) { StartRow(row[1].place); });

    Xbyak::Label rest, done;
    xor_(r9d, r9d);
    sub(rcx, length_);
    if (std::ranges::any_of(chain_.links, MayStream)) {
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
    WriteGroup(Group::kShort);
    L(done);

    ForEachRowSum(chain_, [&](const Link* row) { EndRow(row); });
    vzeroupper();
    for (size_t i = borrowed; i-- > 0;) pop(preserved[i]);
    ret();
    return getSize();
  }

 private:
  static bool MayStream(const Link& link) {
    return link.op >= Op::kStore && link.op <= Op::kStoreBool && link.extra != 0;
  }

  static Ymm Running(int k) { return Ymm(k); }
  static Ymm Temporary(int k) { return Ymm(2 + k); }
  static Xmm Lower(const Xmm& vector) { return Xmm(vector.getIdx()); }

  template <typename Member>
  Address Literal(const Member& member, const RegExp& offset = {}) const {
    return ptr[rdi + offset +
               (reinterpret_cast<uintptr_t>(&member) - reinterpret_cast<uintptr_t>(&kLiterals))];
  }

  // Tensors get the registers first, since most strips are never in memory.
  size_t AssignPointers() {
    const std::array<Reg64, 8> registers = {r10, r11, rbx, rbp, r12, r13, r14, r15};
    for (const bool moving : {true, false}) {
      for (const Link& link : chain_.links) {
        for (const Place place : {link.load_before, link.place}) {
          const auto saves = [&](const Link& other) {
            return other.save_after.index == place.index;
          };
          if (place.index != Link::kNowhere && (place.scale != 0) == moving &&
              link.op != Op::kAddToRow && std::ranges::none_of(chain_.links, saves) &&
              pointers_.size() < registers.size()) {
            pointers_.try_emplace(place.index, registers[pointers_.size()]);
          }
        }
      }
    }
    return pointers_.size();
  }

  // It may use rax, and is then good until the next call.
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
      for (int k = 0; k < 2; ++k) use(k, Ymm(held->second + k));
      return;
    }
    const RegExp at = At(place);
    for (int k = 0; k < 2; ++k) use(k, ptr[at + 32 * k]);
  }

  // The strip stays in memory if no registers are free.
  void HoldStrip(Place strip) {
    for (int first = 6; first < 14; first += 2) {
      if (std::ranges::none_of(strips_, [&](const auto& held) { return held.second == first; })) {
        strips_[strip.index] = first;
        return;
      }
    }
  }

  void Put(const Operand& to, const Ymm& from) {
    to.isMEM() ? vmovups(to.getAddress(), from) : vmovaps(Ymm(to.getIdx()), from);
  }

  void Loop(Group group, const Xbyak::Label& exit) {
    Xbyak::Label again;
    cmp(rdx, rcx);
    jg(exit);
    align(32);
    L(again);
    for (const auto& [place, distance] : chain_.prefetched) {
      if (std::in_range<int32_t>(distance)) prefetcht0(ptr[At(place) + distance]);
    }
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

  // In a short group, rcx is the number of elements that matter.
  void WriteGroup(Group group) {
    group_ = group;
    const std::map<uint16_t, int> rows = strips_;
    for (const Link* link = chain_.links.data(); link != std::to_address(chain_.links.end());
         ++link) {
      if (link->load_before.index != Link::kNowhere) Load(Op::kLoad, link->load_before);
      const Op op = link->op;
      link = WriteLink(link);
      if (op == Op::kNeg) {
        widened_ = -widened_;
      } else if (op != Op::kAddToRow && op != Op::kAddToColumns) {
        widened_ = 0;
      }
      std::erase_if(strips_, [&](const auto& held) {
        return !rows.contains(held.first) && last_reader_[held.first] <= link;
      });
      if (link->save_after.index == Link::kNowhere) continue;
      HoldStrip(link->save_after);
      ForEachVector(link->save_after, [&](int k, const Operand& x) { Put(x, Running(k)); });
    }
    strips_ = rows;
  }

  // Returns the last link that it used.
  const Link* WriteLink(const Link* link) {
    const Op op = link->op;
    if (op <= Op::kLoadBool) {
      Load(op, link->place);
    } else if (op == Op::kAddToRow || op == Op::kAddToColumns) {
      AddToSums(op == Op::kAddToRow ? ++link : link);
    } else if (op <= Op::kStoreBool) {
      Store(*link);
    } else if (op <= Op::kSquare) {
      for (int k = 0; k < 2; ++k) Unary(op, Running(k));
    } else if (op <= Op::kDrop) {
      ForEachVector(link->place, [&](int k, const Operand& x) { Binary(op, Running(k), x); });
    } else if (op == Op::kSelect) {
      ForEachVector(link[1].place, [&](int k, const Operand& no) { vmovups(Temporary(k), no); });
      ForEachVector(link++->place, [&](int k, const Operand& yes) {
        vblendvps(Running(k), Temporary(k), yes, Running(k));
      });
    } else {
      AddN({link, link->extra + size_t{1}});
      link += link->extra;
    }
    return link;
  }

  void Load(Op op, Place place) {
    widened_ = 0;
    if (op == Op::kLoad)
      return ForEachVector(place, [&](int k, const Operand& x) { vmovups(Running(k), x); });
    const RegExp at = At(place);
    for (int k = 0; k < 2; ++k) {
      const Ymm a = Running(k);
      if (op == Op::kLoadFloat32) {
        vcvtps2pd(a, ptr[at + 16 * k]);
      } else if (op == Op::kLoadBool) {
        single_ ? vpmovzxbd(a, ptr[at + 8 * k]) : vpmovzxbq(a, ptr[at + 4 * k]);
        single_ ? vpcmpgtd(a, a, Literal(kLiterals.zeros))
                : vpcmpgtq(a, a, Literal(kLiterals.zeros));
      } else if (op == Op::kLoadFloat16) {
        vcvtph2ps(a, ptr[at + 16 * k]);
      } else {
        vbroadcasti128(a, ptr[at + 16 * k]);
        vpshufb(a, a, Literal(kLiterals.spread));
      }
    }
  }

  void Unary(Op op, const Ymm& a) {
    if (op == Op::kNeg)
      vxorps(a, a, single_ ? Literal(kLiterals.sign32) : Literal(kLiterals.sign64));
    if (op == Op::kAbs)
      vandps(a, a, single_ ? Literal(kLiterals.magnitude32) : Literal(kLiterals.magnitude64));
    if (op == Op::kSqrt) single_ ? vsqrtps(a, a) : vsqrtpd(a, a);
    if (op == Op::kTwice) Binary(Op::kAdd, a, a);
    if (op == Op::kSquare) Binary(Op::kMul, a, a);
  }

  void Compare(const Ymm& mask, const Ymm& a, const Operand& b, Predicate predicate) {
    single_ ? vcmpps(mask, a, b, predicate) : vcmppd(mask, a, b, predicate);
  }

  void Binary(Op op, const Ymm& a, const Operand& x) {
    const bool reversed = op == Op::kSubReversed || op == Op::kDivReversed ||
                          op == Op::kMaximumReversed || op == Op::kMinimumReversed;
    const Ymm first = reversed ? ymm2 : a;
    const Operand& second = reversed ? a : x;
    if (reversed) vmovups(first, x);
    switch (reversed ? static_cast<Op>(static_cast<int>(op) - 1) : op) {
      // clang-format off
      case Op::kAdd: return single_ ? vaddps(a, a, x) : vaddpd(a, a, x);
      case Op::kMul: return single_ ? vmulps(a, a, x) : vmulpd(a, a, x);
      case Op::kSub: return single_ ? vsubps(a, first, second) : vsubpd(a, first, second);
      case Op::kDiv: return single_ ? vdivps(a, first, second) : vdivpd(a, first, second);
      case Op::kLess: return Compare(a, a, x, kLt);
      case Op::kLessReversed: return Compare(a, a, x, kGt);
      case Op::kLessEqual: return Compare(a, a, x, kLe);
      case Op::kLessEqualReversed: return Compare(a, a, x, kGe);
      case Op::kEqual: return Compare(a, a, x, kEq);
      case Op::kNotEqual: return Compare(a, a, x, kNe);
      case Op::kKeep: return vandps(a, a, x);
      case Op::kDrop: return vandnps(a, a, x);
      case Op::kMaximum: single_ ? vmaxps(ymm3, first, second) : vmaxpd(ymm3, first, second); break;
      default: single_ ? vminps(ymm3, first, second) : vminpd(ymm3, first, second); break;
        // clang-format on
    }
    // Those two give the second operand for any NaN.
    Compare(ymm4, first, first, kNaN);
    vblendvps(a, ymm3, first, ymm4);
  }

  // Half `part` of a float32 vector, as float64.
  void Widen(const Ymm& wide, const Operand& x, int part) {
    if (x.isMEM()) return vcvtps2pd(wide, ptr[x.getAddress().getRegExp() + 16 * part]);
    if (part == 1) vextractf128(Lower(wide), Ymm(x.getIdx()), 1);
    vcvtps2pd(wide, Xmm(part == 1 ? wide.getIdx() : x.getIdx()));
  }

  void AddN(std::span<const Link> addends) {
    for (int i = 0; i < 4; ++i) vxorps(Temporary(i), Temporary(i), Temporary(i));
    for (const Link& addend : addends) {
      ForEachVector(addend.place, [&](int k, const Operand& x) {
        if (!single_) return vaddpd(Temporary(k), Temporary(k), x);
        for (int part = 0; part < 2; ++part) {
          Widen(ymm15, x, part);
          vfmadd231pd(Temporary(2 * k + part), ymm15, ymm14);
        }
      });
    }
    for (int k = 0; k < 2; ++k) {
      if (!single_) {
        vmovaps(Running(k), Temporary(k));
        continue;
      }
      vcvtpd2ps(Lower(Running(k)), Temporary(2 * k));
      vcvtpd2ps(xmm15, Temporary(2 * k + 1));
      vinsertf128(Running(k), Running(k), xmm15, 1);
    }
  }

  // Leaves the running value in the temporaries as float64, with zeros past a short group's end.
  void WidenRunning() {
    if (group_ == Group::kShort) imul(r8, rcx, single_ ? -4 : -8);
    for (int k = 0; k < 2; ++k) {
      const Ymm kept = group_ == Group::kShort ? ymm15 : Running(k);
      if (group_ == Group::kShort) vandps(kept, Running(k), Literal(kLiterals.zeros, r8 + 32 * k));
      if (!single_) vmovaps(Temporary(k), kept);
      for (int part = 0; single_ && part < 2; ++part) Widen(Temporary(2 * k + part), kept, part);
    }
    widened_ = 1;
  }

  // As in Adder, a product with 1 keeps the sums off the units that convert.
  void AddToSums(const Link* link) {
    if (widened_ == 0) WidenRunning();
    const auto add = [&](const Operand& sum, int i) {
      const Ymm total(sum.isMEM() ? 15 : sum.getIdx());
      if (sum.isMEM()) vmovupd(total, sum);
      widened_ > 0 ? vfmadd231pd(total, Temporary(i), ymm14)
                   : vfnmadd231pd(total, Temporary(i), ymm14);
      if (sum.isMEM()) Put(sum, total);
    };
    if (link->op == Op::kAddToColumns) {
      const RegExp at = At(link->place);
      for (int i = 0; i < length_ / 4; ++i) add(ptr[at + 32 * i], i);
      return;
    }
    for (int i = 0; i < length_ / 4; i += 2)
      ForEachVector(link->place, [&](int k, const Operand& sum) { add(sum, i + k); });
  }

  void StartRow(Place strip) {
    HoldStrip(strip);
    vxorps(ymm0, ymm0, ymm0);
    ForEachVector(strip, [&](int /*k*/, const Operand& sum) { Put(sum, ymm0); });
  }

  void EndRow(const Link* link) {
    ForEachVector(link[1].place, [&](int k, const Operand& sum) { vmovupd(Ymm(k), sum); });
    vaddpd(ymm0, ymm0, ymm1);
    vextractf128(xmm1, ymm0, 1);
    vaddpd(xmm0, xmm0, xmm1);
    vhaddpd(xmm0, xmm0, xmm0);
    const Address total = ptr[At(link->place)];
    vaddsd(xmm0, xmm0, total);
    vmovsd(total, xmm0);
  }

  // As RoundForBFloat16, and then packed into ymm2.
  void NarrowToBFloat16() {
    for (int k = 0; k < 2; ++k) {
      const Ymm t = Temporary(k);
      vpsrld(t, Running(k), 16);
      vpand(t, t, Literal(kLiterals.odd));
      vpaddd(t, t, Literal(kLiterals.half));
      vpaddd(t, t, Running(k));
    }
    Xbyak::Label mended;
    Compare(ymm4, ymm0, ymm1, kNaN);
    vtestps(ymm4, ymm4);
    jz(mended);
    for (int k = 0; k < 2; ++k) {
      Compare(ymm4, Running(k), Running(k), kNaN);
      vorps(ymm5, Running(k), Literal(kLiterals.quiet));
      vblendvps(Temporary(k), Temporary(k), ymm5, ymm4);
    }
    L(mended);
    for (int k = 0; k < 2; ++k) vpsrld(Temporary(k), Temporary(k), 16);
    vpackusdw(ymm2, ymm2, ymm3);
    vpermq(ymm2, ymm2, 0xD8);
  }

  // The vectors that hold the group as the store wants it.
  std::vector<Xmm> Narrow(Op op) {
    if (op == Op::kStore) return {ymm0, ymm1};
    if (op == Op::kStoreBFloat16) {
      NarrowToBFloat16();
      return {ymm2};
    }
    if (op == Op::kStoreBool) {
      vpackssdw(ymm2, ymm0, ymm1);
      vpermq(ymm2, ymm2, 0xD8);
      vextracti128(xmm3, ymm2, 1);
      vpacksswb(xmm2, xmm2, xmm3);
      vpabsb(xmm2, xmm2);
      return {xmm2};
    }
    for (int k = 0; k < 2; ++k) {
      const Xmm t = Lower(Temporary(k));
      op == Op::kStoreFloat32 ? vcvtpd2ps(t, Running(k)) : vcvtps2ph(t, Running(k), 0);
    }
    return {xmm2, xmm3};
  }

  void Store(const Link& link) {
    // A short group goes by way of the 128 bytes that a function may use below the stack.
    const RegExp staging = rsp - 64;
    const std::vector<Xmm> vectors = Narrow(link.op);
    RegExp at = group_ == Group::kShort ? staging : At(link.place);
    for (const Xmm& vector : vectors) {
      group_ == Group::kStreamed&& MayStream(link) ? vmovntps(ptr[at], vector)
                                                   : vmovups(ptr[at], vector);
      at = at + vector.getBit() / 8;
    }
    if (group_ != Group::kShort) return;
    lea(rax, ptr[At(link.place)]);
    xor_(r8d, r8d);
    for (int elements = length_ / 2; elements > 0; elements /= 2) {
      Xbyak::Label skipped;
      test(cl, elements);
      jz(skipped);
      Copy(ptr[staging + r8], ptr[rax + r8], elements * link.place.scale);
      add(r8d, elements * link.place.scale);
      L(skipped);
    }
  }

  // `bytes` is a power of two, up to 32.
  void Copy(const Address& from, const Address& to, int bytes) {
    if (bytes >= 16) {
      const Xmm spare = bytes == 32 ? Xmm(ymm15) : xmm15;
      vmovups(spare, from);
      return vmovups(to, spare);
    }
    if (bytes == 8) return vmovq(xmm15, from), vmovq(to, xmm15);
    if (bytes == 4) return vmovd(xmm15, from), vmovd(to, xmm15);
    if (bytes == 2) return vpbroadcastw(xmm15, from), vpextrw(to, xmm15, 0);
    vpbroadcastb(xmm15, from);
    vpextrb(to, xmm15, 0);
  }

  const Chain& chain_;
  const bool single_;                            // float32, and not float64.
  const int length_;                             // Of a group.
  std::map<uint16_t, const Link*> last_reader_;  // By place.
  std::map<uint16_t, Reg64> pointers_;           // By place.
  std::map<uint16_t, int> strips_;               // By place: the first of its two registers.
  Group group_ = Group::kWhole;
  int widened_ = 0;  // Unless 0, the temporaries times this are the running value in float64.
};

// A float64 chain seldom meets 16-bit floats or stores a bool, and leaves that to the interpreter.
bool CanAssemble(const Chain& chain) {
  return chain.dtype == DType::kFloat32 || std::ranges::none_of(chain.links, [](const Link& link) {
           using enum Link::Op;
           return link.op == kLoadFloat16 || link.op == kLoadBFloat16 ||
                  (link.op >= kStoreFloat16 && link.op <= kStoreBool);
         });
}

}  // namespace

void Assemble(Chain& chain) {
  if (InstructionSet() != "AVX2" || !CanAssemble(chain)) return;
  constexpr size_t kMostLinkBytes = 1024;  // In all three kinds of group.
  std::vector<uint8_t> code(kMostLinkBytes * (chain.links.size() + 1));
  const size_t size = Assembler(chain, code).Write();

  // The pages are never writable and executable at once.
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return;
  std::shared_ptr<void> owner(pages, [size](void* mapped) { munmap(mapped, size); });
  std::memcpy(pages, code.data(), size);
  if (mprotect(pages, size, PROT_READ | PROT_EXEC) != 0) return;
  chain.function = reinterpret_cast<Chain::Function>(pages);
  chain.code = std::move(owner);
}

}  // namespace fanfold::kernels::cpu

#else

void fanfold::kernels::cpu::Assemble(Chain& /*chain*/) {}

#endif
