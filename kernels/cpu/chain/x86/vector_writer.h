// Emits the code for each chain instruction's arithmetic and conversions, on a group of two vectors
// of AVX2 or of AVX-512.

#ifndef FANFOLD_KERNELS_CPU_CHAIN_X86_VECTOR_WRITER_H_
#define FANFOLD_KERNELS_CPU_CHAIN_X86_VECTOR_WRITER_H_

#include <xbyak/xbyak.h>

#include <array>
#include <span>
#include <vector>

#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/simd/exp_constants.h"

namespace fanfold::kernels::cpu {

using Xbyak::Address;
using Xbyak::Operand;
using Xbyak::Reg64;
using Xbyak::RegExp;
using Xbyak::Xmm;
using Xbyak::Ymm;
using Xbyak::Zmm;

template <typename T>
using Lanes = std::array<T, 64 / sizeof(T)>;

template <typename T>
constexpr Lanes<T> Repeated(T value) {
  Lanes<T> lanes{};
  lanes.fill(value);
  return lanes;
}

// The constants that assembled code reads from memory.
struct alignas(64) Literals {
  // A window that slides over these two arrays is a mask of an AVX2 group's first bytes.
  Lanes<uint8_t> ones = Repeated<uint8_t>(0xFF), zeros{};

  Lanes<uint32_t> sign32 = Repeated(0x8000'0000U), magnitude32 = Repeated(~0x8000'0000U);
  Lanes<uint64_t> sign64 = Repeated<uint64_t>(1ULL << 63);
  Lanes<uint64_t> magnitude64 = Repeated<uint64_t>(~(1ULL << 63));
  Lanes<double> one = Repeated(1.0);
  Lanes<uint32_t> odd = Repeated(1U), half = Repeated(0x7FFFU), quiet = Repeated(0x40'0000U);
  Lanes<uint32_t> infinity = Repeated(0x7F80'0000U);

  // A byte shuffle that puts each bfloat16 in the upper half of a lane.
  Lanes<uint32_t> spread = {0x0100'8080, 0x0302'8080, 0x0504'8080, 0x0706'8080,
                            0x0908'8080, 0x0B0A'8080, 0x0D0C'8080, 0x0F0E'8080};

  // Each of these is broadcast as it is read.
  float one32 = 1, two32 = 2;
  ExpConstants exp;
};
inline constexpr Literals kLiterals;

// Vectors 0-1 hold the running value, 2-5 are temporaries, and 15 is a spare, as is the mask k1.
// rdi must point at kLiterals. Every op has the bits that the interpreter gives it at the same
// width.
class VectorWriter : protected Xbyak::CodeGenerator {
 protected:
  using Op = ChainInstruction::Op;

  // The predicates of vcmpps. Only the last two hold for a NaN.
  enum Predicate : uint8_t { kEq = 0, kLt = 17, kLe = 18, kGe = 29, kGt = 30, kNaN = 3, kNe = 4 };

  VectorWriter(DType dtype, bool wide, std::span<uint8_t> memory)
      : CodeGenerator(memory.size(), memory.data()),
        single_(dtype == DType::kFloat32),
        wide_(wide),
        bytes_(wide ? 64 : 32) {
    setDefaultJmpNEAR(true);
  }

  Xmm Vector(int index) const { return wide_ ? Xmm(Zmm(index)) : Xmm(Ymm(index)); }
  Xmm Running(int k) const { return Vector(k); }
  Xmm Temporary(int k) const { return Vector(2 + k); }
  Xmm Spare() const { return Vector(15); }
  Xmm Lower(const Operand& vector) const {
    return wide_ ? Xmm(Ymm(vector.getIdx())) : Xmm(vector.getIdx());
  }

  template <typename Member>
  RegExp AddressOf(const Member& member) const {
    return rdi + (reinterpret_cast<uintptr_t>(&member) - reinterpret_cast<uintptr_t>(&kLiterals));
  }
  template <typename Member>
  Address Literal(const Member& member, const RegExp& offset = {}) const {
    return ptr[AddressOf(member) + offset];
  }
  Address Each(const float& member) const { return ptr_b[AddressOf(member)]; }

  void MoveVector(const Operand& to, const Xmm& from) {
    to.isMEM() ? vmovups(to.getAddress(), from) : vmovaps(Vector(to.getIdx()), from);
  }

  void Broadcast(const Xmm& to, const Address& from) {
    single_ ? vbroadcastss(to, from) : vbroadcastsd(static_cast<const Ymm&>(to), from);
  }

  // Emits any load except kLoad.
  void LoadConverted(Op op, const RegExp& at) {
    for (int k = 0; k < 2; ++k) {
      const Xmm a = Running(k);
      const Address half = ptr[at + bytes_ / 2 * k];
      if (op == Op::kLoadFloat32) {
        vcvtps2pd(a, half);
      } else if (op == Op::kLoadBool) {
        LoadMask(a, ptr[at + bytes_ / (single_ ? 4 : 8) * k]);
      } else if (op == Op::kLoadFloat16) {
        vcvtph2ps(a, half);
      } else if (wide_) {
        vpmovzxwd(a, half);
        vpslld(a, a, 16);
      } else {
        vbroadcasti128(Ymm(k), half);
        vpshufb(a, a, Literal(kLiterals.spread));
      }
    }
  }

  void Unary(Op op, const Xmm& a) {
    if (op == Op::kNeg)
      vxorps(a, a, single_ ? Literal(kLiterals.sign32) : Literal(kLiterals.sign64));
    if (op == Op::kAbs)
      vandps(a, a, single_ ? Literal(kLiterals.magnitude32) : Literal(kLiterals.magnitude64));
    if (op == Op::kSqrt) single_ ? vsqrtps(a, a) : vsqrtpd(a, a);
    if (op == Op::kTwice) Binary(Op::kAdd, a, a);
    if (op == Op::kSquare) Binary(Op::kMul, a, a);
    if (op == Op::kPlusZero) Binary(Op::kAdd, a, Literal(kLiterals.zeros));
    if (op == Op::kExp) Exp(a);
    if (op == Op::kTanh) Tanh(a);
  }

  void Binary(Op op, const Xmm& a, const Operand& x) {
    const bool reversed = op == Op::kSubReversed || op == Op::kDivReversed ||
                          op == Op::kMaximumReversed || op == Op::kMinimumReversed;
    const Xmm first = reversed ? Temporary(0) : a, extreme = Temporary(1);
    const Operand& second = reversed ? a : x;
    if (reversed) vmovups(first, x);
    switch (reversed ? static_cast<Op>(static_cast<int>(op) - 1) : op) {
      // clang-format off
      case Op::kAdd: return single_ ? vaddps(a, a, x) : vaddpd(a, a, x);
      case Op::kMul: return single_ ? vmulps(a, a, x) : vmulpd(a, a, x);
      case Op::kSub: return single_ ? vsubps(a, first, second) : vsubpd(a, first, second);
      case Op::kDiv: return single_ ? vdivps(a, first, second) : vdivpd(a, first, second);
      case Op::kLess: return CompareInPlace(a, x, kLt);
      case Op::kLessReversed: return CompareInPlace(a, x, kGt);
      case Op::kLessEqual: return CompareInPlace(a, x, kLe);
      case Op::kLessEqualReversed: return CompareInPlace(a, x, kGe);
      case Op::kEqual: return CompareInPlace(a, x, kEq);
      case Op::kNotEqual: return CompareInPlace(a, x, kNe);
      case Op::kZeroUnless: return vandps(a, a, x);
      case Op::kZeroWhere: return vandnps(a, a, x);
      case Op::kMaximum: single_ ? vmaxps(extreme, first, second) : vmaxpd(extreme, first, second); break;
      default: single_ ? vminps(extreme, first, second) : vminpd(extreme, first, second); break;
        // clang-format on
    }
    // vmax and vmin return the second operand if either is NaN, so a NaN in the first is put back.
    Compare(first, first, kNaN);
    Blend(a, extreme, first);
  }

  // a = a ? yes : no
  void Select(const Xmm& a, const Operand& yes, const Xmm& no) {
    wide_ ? vpternlogd(a, no, yes, 0xAC) : vblendvps(a, no, yes, a);
  }

  // As Cube in functions.cc, for float32.
  void Cube(const Xmm& a) {
    const Xmm square = Temporary(0), exact = Temporary(1), rough = Temporary(3);
    vmulps(square, a, a);
    vmovaps(exact, a);
    vfmsub213ps(exact, a, square);
    vmulps(exact, exact, a);
    vfmadd231ps(exact, square, a);
    vmulps(rough, square, a);
    vandps(a, rough, Literal(kLiterals.magnitude32));
    Compare(a, Literal(kLiterals.infinity), kLt);
    Blend(a, rough, exact);
  }

  // Converts half `part` of a float32 vector to float64.
  void Widen(const Xmm& to, const Operand& x, int part) {
    if (x.isMEM()) return vcvtps2pd(to, ptr[x.getAddress().getRegExp() + bytes_ / 2 * part]);
    if (part == 1) ExtractUpper(to, x);
    vcvtps2pd(to, Lower(part == 1 ? to : x));
  }

  void ExtractUpper(const Xmm& to, const Operand& from) {
    wide_ ? vextractf32x8(Lower(to), Zmm(from.getIdx()), 1)
          : vextractf128(Lower(to), Ymm(from.getIdx()), 1);
  }

  // Rounds two float64 vectors into one of float32.
  void NarrowPair(const Xmm& to, const Xmm& low, const Xmm& high) {
    const int index = to.getIdx();
    vcvtpd2ps(Lower(to), low);
    vcvtpd2ps(Lower(Spare()), high);
    wide_ ? vinsertf32x8(Zmm(index), Zmm(index), ymm15, 1)
          : vinsertf128(Ymm(index), Ymm(index), xmm15, 1);
  }

  // Converts the running value to the dtype of a store, and returns the registers that hold it.
  // With AVX-512, that is one for each vector.
  std::vector<Xmm> Narrow(Op op) {
    if (op == Op::kStore) return {Running(0), Running(1)};
    if (op == Op::kStoreBool) return NarrowToBool();
    if (op == Op::kStoreBFloat16) RoundToBFloat16();
    if (op == Op::kStoreBFloat16 && !wide_) {
      vpackusdw(ymm2, ymm2, ymm3);
      vpermq(ymm2, ymm2, 0xD8);
      return {ymm2};
    }
    for (int k = 0; k < 2; ++k) {
      const Xmm t = Lower(Temporary(k));
      if (op == Op::kStoreFloat32) vcvtpd2ps(t, Running(k));
      if (op == Op::kStoreFloat16) vcvtps2ph(t, Running(k), 0);
      if (op == Op::kStoreBFloat16) vpmovdw(t, Temporary(k));
    }
    return {Lower(Temporary(0)), Lower(Temporary(1))};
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
  const bool wide_;    // Whether the vectors are those of AVX-512.
  const int bytes_;    // Of one vector.

 private:
  // Leaves a mask for Blend, in k1 or else in the third temporary.
  void Compare(const Xmm& a, const Operand& b, Predicate predicate) {
    if (wide_) return single_ ? vcmpps(k1, a, b, predicate) : vcmppd(k1, a, b, predicate);
    single_ ? vcmpps(ymm4, a, b, predicate) : vcmppd(ymm4, a, b, predicate);
  }

  void Blend(const Xmm& to, const Xmm& no, const Operand& yes) {
    if (!wide_) return vblendvps(to, no, yes, ymm4);
    single_ ? vblendmps(to | k1, no, yes) : vblendmpd(to | k1, no, yes);
  }

  void CompareInPlace(const Xmm& a, const Operand& b, Predicate predicate) {
    if (!wide_) return single_ ? vcmpps(a, a, b, predicate) : vcmppd(a, a, b, predicate);
    Compare(a, b, predicate);
    single_ ? vpmovm2d(a, k1) : vpmovm2q(a, k1);
  }

  void LoadMask(const Xmm& a, const Address& bools) {
    single_ ? vpmovzxbd(a, bools) : vpmovzxbq(a, bools);
    if (!wide_)
      return single_ ? vpcmpgtd(a, a, Literal(kLiterals.zeros))
                     : vpcmpgtq(a, a, Literal(kLiterals.zeros));
    single_ ? vptestmd(k1, a, a) : vptestmq(k1, a, a);
    single_ ? vpmovm2d(a, k1) : vpmovm2q(a, k1);
  }

  std::vector<Xmm> NarrowToBool() {
    if (wide_) {
      for (int k = 0; k < 2; ++k) {
        vpsrld(Temporary(k), Running(k), 31);
        vpmovdb(Xmm(2 + k), Temporary(k));
      }
      return {xmm2, xmm3};
    }
    vpackssdw(ymm2, ymm0, ymm1);
    vpermq(ymm2, ymm2, 0xD8);
    vextracti128(xmm3, ymm2, 1);
    vpacksswb(xmm2, xmm2, xmm3);
    vpabsb(xmm2, xmm2);
    return {xmm2};
  }

  // Rounds as RoundForBFloat16 does, into the low halves of the first two temporaries' lanes.
  void RoundToBFloat16() {
    for (int k = 0; k < 2; ++k) {
      const Xmm t = Temporary(k);
      vpsrld(t, Running(k), 16);
      vandps(t, t, Literal(kLiterals.odd));
      vpaddd(t, t, Literal(kLiterals.half));
      vpaddd(t, t, Running(k));
    }
    Xbyak::Label no_nan;
    Compare(Running(0), Running(1), kNaN);
    wide_ ? kortestw(k1, k1) : vtestps(ymm4, ymm4);
    jz(no_nan);
    for (int k = 0; k < 2; ++k) {
      Compare(Running(k), Running(k), kNaN);
      vorps(Temporary(3), Running(k), Literal(kLiterals.quiet));
      Blend(Temporary(k), Temporary(k), Temporary(3));
    }
    L(no_nan);
    for (int k = 0; k < 2; ++k) vpsrld(Temporary(k), Temporary(k), 16);
  }

  // The rest follows math-inl.h, for float32 with AVX-512. This is ExpParts: it leaves `biased` and
  // `n` in the first two temporaries, and replaces x with the fraction.
  void SplitExp(const Xmm& x) {
    const ExpConstants& c = kLiterals.exp;
    const Xmm biased = Temporary(0), n = Temporary(1), sum = Temporary(2), square = Temporary(3);
    vbroadcastss(biased, Literal(c.rounder));
    vfmadd231ps(biased, x, Each(c.log2_e));
    vsubps(n, biased, Each(c.rounder));
    vfnmadd231ps(x, n, Each(c.ln2_high));
    vfmadd231ps(x, n, Each(c.minus_ln2_low));
    vbroadcastss(sum, Literal(c.series[0]));
    for (const float& coefficient : std::span(c.series).subspan(1))
      vfmadd213ps(sum, x, Each(coefficient));
    vmulps(square, x, x);
    vfmadd231ps(x, square, sum);
  }

  void Exp(const Xmm& a) {
    vbroadcastss(Temporary(0), Literal(kLiterals.exp.lowest));
    vmaxps(a, Temporary(0), a);
    vbroadcastss(Temporary(0), Literal(kLiterals.exp.highest));
    vminps(a, Temporary(0), a);
    SplitExp(a);
    vaddps(a, a, Each(kLiterals.one32));
    vscalefps(a, a, Temporary(1));
  }

  void Tanh(const Xmm& a) {
    const Xmm t = Spare(), scale = Temporary(0), other = Temporary(1);
    vaddps(t, a, a);
    vandps(t, t, Literal(kLiterals.magnitude32));
    vbroadcastss(other, Literal(kLiterals.exp.highest_for_tanh));
    vminps(t, other, t);
    SplitExp(t);
    vpslld(scale, scale, 23);
    vsubps(other, scale, Each(kLiterals.one32));
    vfmadd213ps(t, scale, other);
    vaddps(other, t, Each(kLiterals.two32));
    vdivps(t, t, other);
    vpternlogd(a, t, Literal(kLiterals.sign32), 0xEC);  // t | (a & sign)
  }
};

}  // namespace fanfold::kernels::cpu

#endif  // FANFOLD_KERNELS_CPU_CHAIN_X86_VECTOR_WRITER_H_
