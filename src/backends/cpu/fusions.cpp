// The steps for trees of primitives. Each pass over a tile costs more than its arithmetic.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/fusions.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

std::vector<Fusion> list_fusions() { return {}; }

#else
namespace {

// clang-format off
#include "backends/cpu/simd-inl.h"
#include "backends/cpu/primitive-inl.h"
// clang-format on

using Word = Simd<uint32_t>;

/// Any value.
struct X {
  static constexpr size_t kLeaves = 1;
  static void list(std::vector<Term>& terms) { terms.push_back({}); }
  static Word evaluate(const Word* leaves) { return *leaves; }
};

/// `Lanes` on operands of type T.
template <Term kTerm, class Lanes, class T, class... Operands>
struct Tree {
  static constexpr size_t kLeaves = (Operands::kLeaves + ...);

  static void list(std::vector<Term>& terms) {
    terms.push_back({kTerm.op, kTerm.type, sizeof...(Operands)});
    (Operands::list(terms), ...);
  }

  static Word evaluate(const Word* leaves) {
    const std::array<Simd<T>, sizeof...(Operands)> in{
        bit_cast<T>(Operands::evaluate(std::exchange(leaves, leaves + Operands::kLeaves)))...};
    return bit_cast<uint32_t>(on(in, std::index_sequence_for<Operands...>()));
  }

  template <size_t... K>
  static auto on(const std::array<Simd<T>, sizeof...(K)>& in, std::index_sequence<K...> /*all*/) {
    return Lanes::apply(in[K]...);
  }

  template <class... Leaves>
  HWY_FLATTEN static Word apply(Leaves... leaves) {
    return evaluate(std::array<Word, kLeaves>{leaves...}.data());
  }
};

template <Op kOp, class T, class... Operands>
using Of = Tree<Term{kOp, dtype_of<T>, 0}, Primitive<kOp>, T, Operands...>;

template <class A, class B>
using Add = Of<Op::Add, float, A, B>;
template <class A, class B>
using Sub = Of<Op::Sub, float, A, B>;
template <class A, class B>
using Mul = Of<Op::Mul, float, A, B>;
template <class Condition>
using Select =
    Tree<Term{Op::Select, DType::Bool, 0}, Primitive<Op::Select>, uint32_t, Condition, X, X>;
template <class A>
using Sum = Tree<Term{Op::Sum, DType::Float32, 0}, Primitive<Op::Add>, float, A, X>;
struct Squaring {
  static Simd<float> apply(Simd<float> a) { return a * a; }
};
template <class A>
using Square = Tree<Term{Op::Mul, DType::Float32, 0}, Squaring, float, A>;
using Magnitude = Of<Op::Abs, float, X>;
using Below = Of<Op::Lt, float, Magnitude, X>;
using Above = Of<Op::Lt, float, X, Magnitude>;
using Outside = Tree<Term{Op::Or, DType::Bool, 0}, Primitive<Op::Or>, uint32_t, Below, Above>;
using Product = Mul<X, X>;
using Difference = Sub<X, X>;
using Quotient = Of<Op::Div, float, X, X>;
using Root = Of<Op::Sqrt, float, X>;
template <Op kOp, class A = X, class B = X>
using Bits = Of<kOp, uint32_t, A, B>;
using XorShift = Bits<Op::Xor, Bits<Op::Shr> >;
/// For 8-bit state: a magnitude in a code's place plus noise, and the word that then holds the
/// code.
using Noisy = Bits<Op::Add, Add<Bits<Op::Max>, X>, Bits<Op::Shr, Bits<Op::Mul> > >;
using SignedCode = Bits<Op::Or, Bits<Op::Sub, Bits<Op::Mul> >, Bits<Op::And> >;
using RootCode = Bits<Op::Max, Bits<Op::Mul>, Bits<Op::Min> >;
template <class A>
using Masked = Tree<Term{Op::Select, DType::Bool, 0}, Primitive<Op::Select>, uint32_t, X, A, X>;

/// The `odd_integer` of odd-inl.h, for int32.
using ToOdd = Bits<Op::And, Bits<Op::Or, X, Bits<Op::Add, Bits<Op::And> > > >;
using OddInteger = Tree<Term{Op::Select, DType::Bool, 0}, Primitive<Op::Select>, uint32_t,
                        Bits<Op::Lt, Bits<Op::Add> >, X, ToOdd>;

using SignOrAll = Of<Op::Or, uint32_t, Of<Op::Shr, int32_t, X, X>, X>;
/// What amax sorts by, from a float's bits.
using Key = Of<Op::Sub, uint32_t, Of<Op::Xor, uint32_t, X, SignOrAll>, X>;

template <class Pattern, size_t... K>
Fusion fusion(std::index_sequence<K...> /*leaves*/) {
  Fusion made{{}, simd_step<Pattern, uint32_t, decltype(uint32_t{K})...>};
  Pattern::list(made.terms);
  return made;
}

template <class... Patterns>
std::vector<Fusion> all() {
  return {fusion<Patterns>(std::make_index_sequence<Patterns::kLeaves>())...};
}

}  // namespace

std::vector<Fusion> list_fusions() {
  // clang-format off
  return all<
      Bits<Op::Shr, Masked<SignedCode>>,
      Bits<Op::Shr, Masked<RootCode>>,
      Noisy,
      Sum<Square<Select<Outside>>>,
      Sum<Square<Mul<Select<Below>, X>>>,
      Sum<Square<Mul<Select<Above>, X>>>,
      Add<Mul<Sub<Mul<Difference, X>, X>, X>, X>,
      Add<Mul<Sub<Product, X>, X>, X>,
      OddInteger,
      Mul<Sub<Product, X>, X>,
      Add<Add<Add<Product, X>, X>, X>,
      Add<Mul<Quotient, X>, Product>,
      Add<Mul<Product, X>, Product>,
      Add<Mul<Quotient, X>, X>,
      Add<Mul<Root, X>, X>,
      Add<Mul<Of<Op::Neg, float, X>, X>, Product>,
      Add<Product, Product>,
      Sub<X, Mul<Quotient, X>>,
      Add<Product, X>,
      Add<Root, X>,
      Sub<X, Product>,
      Mul<Product, X>,
      Mul<Difference, X>,
      Key,
      Select<Of<Op::Lt, float, X, X>>,
      Select<Of<Op::Ne, uint32_t, X, X>>,
      Bits<Op::Mul, XorShift>,
      XorShift,
      Sum<Square<X>>,
      Sum<Product>>();
  // clang-format on
}

#endif
}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

std::vector<Fusion> fusions(Target target) { return LANEWISE_ON_TARGET(target, list_fusions)(); }

}  // namespace lanewise::cpu
#endif
