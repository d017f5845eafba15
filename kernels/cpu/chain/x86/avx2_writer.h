// Emits the AVX2 code for each chain instruction's arithmetic and conversions, on a group of two
// vectors.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_X86_AVX2_WRITER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_X86_AVX2_WRITER_H_

#include <xbyak/xbyak.h>

#include <array>
#include <span>
#include <vector>

#include "kernels/cpu/chain/chain.h"

namespace fanfold::kernels::cpu {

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

// The constants that assembled code reads from memory.
struct alignas(64) Literals {
  // A window that slides over these two arrays is a mask of a group's first bytes.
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
inline constexpr Literals kLiterals;

// ymm0-1 hold the running value, ymm2-5 are temporaries, and ymm15 is a spare. rdi must point at
// kLiterals.
class Avx2Writer : protected Xbyak::CodeGenerator {
 protected:
  using Op = ChainInstruction::Op;

  // The predicates of vcmpps. Only the last two hold for a NaN.
  enum Predicate : uint8_t { kEq = 0, kLt = 17, kLe = 18, kGe = 29, kGt = 30, kNaN = 3, kNe = 4 };

  Avx2Writer(DType dtype, std::span<uint8_t> memory)
      : CodeGenerator(memory.size(), memory.data()), single_(dtype == DType::kFloat32) {
    setDefaultJmpNEAR(true);
  }

  static Ymm Running(int k) { return Ymm(k); }
  static Ymm Temporary(int k) { return Ymm(2 + k); }
  static Xmm Lower(const Xmm& vector) { return Xmm(vector.getIdx()); }

  template <typename Member>
  Address Literal(const Member& member, const RegExp& offset = {}) const {
    return ptr[rdi + offset +
               (reinterpret_cast<uintptr_t>(&member) - reinterpret_cast<uintptr_t>(&kLiterals))];
  }

  void MoveVector(const Operand& to, const Ymm& from) {
    to.isMEM() ? vmovups(to.getAddress(), from) : vmovaps(Ymm(to.getIdx()), from);
  }

  // Emits any load except kLoad.
  void LoadConverted(Op op, const RegExp& at) {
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
      case Op::kZeroUnless: return vandps(a, a, x);
      case Op::kZeroWhere: return vandnps(a, a, x);
      case Op::kMaximum: single_ ? vmaxps(ymm3, first, second) : vmaxpd(ymm3, first, second); break;
      default: single_ ? vminps(ymm3, first, second) : vminpd(ymm3, first, second); break;
        // clang-format on
    }
    // vmax and vmin return the second operand if either is NaN, so a NaN in the first is put back.
    Compare(ymm4, first, first, kNaN);
    vblendvps(a, ymm3, first, ymm4);
  }

  // Converts half `part` of a float32 vector to float64.
  void Widen(const Ymm& wide, const Operand& x, int part) {
    if (x.isMEM()) return vcvtps2pd(wide, ptr[x.getAddress().getRegExp() + 16 * part]);
    if (part == 1) vextractf128(Lower(wide), Ymm(x.getIdx()), 1);
    vcvtps2pd(wide, Xmm(part == 1 ? wide.getIdx() : x.getIdx()));
  }

  // Rounds the running value as RoundForBFloat16 does, and packs the result into ymm2.
  void NarrowToBFloat16() {
    for (int k = 0; k < 2; ++k) {
      const Ymm t = Temporary(k);
      vpsrld(t, Running(k), 16);
      vpand(t, t, Literal(kLiterals.odd));
      vpaddd(t, t, Literal(kLiterals.half));
      vpaddd(t, t, Running(k));
    }
    Xbyak::Label no_nan;
    Compare(ymm4, ymm0, ymm1, kNaN);
    vtestps(ymm4, ymm4);
    jz(no_nan);
    for (int k = 0; k < 2; ++k) {
      Compare(ymm4, Running(k), Running(k), kNaN);
      vorps(ymm5, Running(k), Literal(kLiterals.quiet));
      vblendvps(Temporary(k), Temporary(k), ymm5, ymm4);
    }
    L(no_nan);
    for (int k = 0; k < 2; ++k) vpsrld(Temporary(k), Temporary(k), 16);
    vpackusdw(ymm2, ymm2, ymm3);
    vpermq(ymm2, ymm2, 0xD8);
  }

  // Converts the running value to the dtype of a store, and returns the registers that hold it.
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

  const bool single_;  // Whether the chain is float32, and not float64.
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_X86_AVX2_WRITER_H_
