// The steps for primitives.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/primitives.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

#include "backends/cpu/simd-inl.h"

using Predicate = uint32_t;

Predicate predicate(bool on) { return on ? ~0U : 0U; }
[[maybe_unused]] Simd<Predicate> predicate(SimdMask<Predicate> on) {
  return hn::VecFromMask(hn::ScalableTag<Predicate>(), on.raw);
}

template <class T>
T choose(Predicate on, T a, T b) {
  return on != 0 ? a : b;
}
template <class T>
Simd<T> choose(Simd<Predicate> on, Simd<T> a, Simd<T> b) {
  return select(SimdMask<Predicate>{hn::MaskFromVec(on.raw)}, a, b);
}

/// A primitive, on vectors or on single values.
template <Op kOp>
struct Primitive {
  template <class V>
  static V apply(V a) {
    using std::abs, std::sqrt;
    if constexpr (kOp == Op::Sqrt) return sqrt(a);
    if constexpr (kOp == Op::Neg) return -a;
    if constexpr (kOp == Op::Abs) return abs(a);
    if constexpr (kOp == Op::Not) return ~a;
    if constexpr (kOp == Op::Convert) return a;
  }

  template <class V>
  static auto apply(V a, V b) {
    using std::max, std::min;
    if constexpr (kOp == Op::Add) return a + b;
    if constexpr (kOp == Op::Sub) return a - b;
    if constexpr (kOp == Op::Mul) return a * b;
    if constexpr (kOp == Op::Div) return a / b;
    if constexpr (kOp == Op::Min) return min(a, b);
    if constexpr (kOp == Op::Max) return max(a, b);
    if constexpr (kOp == Op::And) return a & b;
    if constexpr (kOp == Op::Or) return a | b;
    if constexpr (kOp == Op::Xor) return a ^ b;
    if constexpr (kOp == Op::Shl) return a << b;
    if constexpr (kOp == Op::Shr) return a >> b;
    if constexpr (kOp == Op::Eq) return predicate(a == b);
    if constexpr (kOp == Op::Ne) return predicate(a != b);
    if constexpr (kOp == Op::Lt) return predicate(a < b);
    if constexpr (kOp == Op::Le) return predicate(a <= b);
  }

  template <class First, class V>
  static V apply(First a, V b, V c) {
    using std::fma;
    if constexpr (kOp == Op::Fma) return fma(a, b, c);
    if constexpr (kOp == Op::Select) return choose(a, b, c);
  }
};

/// A block's lanes past the end of a tensor hold stale values, which must not trap.
struct IntegerDivision {
  template <class T>
  static T apply(T a, T b) {
    return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a / b;
  }
};

template <Op kFirst, Op kSecond>
struct Pair {
  template <class V, class... Rest>
  static auto apply(V a, V b, Rest... rest) {
    return Primitive<kSecond>::apply(Primitive<kFirst>::apply(a, b), rest...);
  }
};

template <class Lanes, class Out, class... In>
constexpr StepFunction best_step() {
  if constexpr (kHasSimd && sizeof(Out) == 4 && ((sizeof(In) == 4) && ...)) {
    return simd_step<Lanes, Out, In...>;
  } else {
    return plain_step<Lanes, Out, In...>;
  }
}

template <class T>
StepFunction shared_step(Op op) {
  // Signed and unsigned integers wrap alike, and only the unsigned may in C++.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, WordOf<T>, T>;
  using Word = WordOf<T>;
  switch (op) {
    case Op::Add: return best_step<Primitive<Op::Add>, Wrapping, Wrapping, Wrapping>();
    case Op::Sub: return best_step<Primitive<Op::Sub>, Wrapping, Wrapping, Wrapping>();
    case Op::Mul: return best_step<Primitive<Op::Mul>, Wrapping, Wrapping, Wrapping>();
    case Op::Eq: return best_step<Primitive<Op::Eq>, Predicate, Wrapping, Wrapping>();
    case Op::Ne: return best_step<Primitive<Op::Ne>, Predicate, Wrapping, Wrapping>();
    case Op::Lt: return best_step<Primitive<Op::Lt>, Predicate, T, T>();
    case Op::Le: return best_step<Primitive<Op::Le>, Predicate, T, T>();
    default: return best_step<Primitive<Op::Select>, Word, Predicate, Word, Word>();
  }
}

template <std::floating_point T>
StepFunction typed_step(Op op) {
  switch (op) {
    case Op::Div: return best_step<Primitive<Op::Div>, T, T, T>();
    case Op::Fma: return best_step<Primitive<Op::Fma>, T, T, T, T>();
    case Op::Sqrt: return best_step<Primitive<Op::Sqrt>, T, T>();
    case Op::Neg: return best_step<Primitive<Op::Neg>, T, T>();
    case Op::Abs: return best_step<Primitive<Op::Abs>, T, T>();
    default: return shared_step<T>(op);
  }
}

template <std::integral T>
StepFunction typed_step(Op op) {
  using Word = WordOf<T>;
  switch (op) {
    case Op::Div: return plain_step<IntegerDivision, T, T, T>;
    case Op::Min: return best_step<Primitive<Op::Min>, T, T, T>();
    case Op::Max: return best_step<Primitive<Op::Max>, T, T, T>();
    case Op::Shr: return best_step<Primitive<Op::Shr>, T, T, T>();
    case Op::Shl: return best_step<Primitive<Op::Shl>, Word, Word, Word>();
    case Op::And: return best_step<Primitive<Op::And>, Word, Word, Word>();
    case Op::Or: return best_step<Primitive<Op::Or>, Word, Word, Word>();
    case Op::Xor: return best_step<Primitive<Op::Xor>, Word, Word, Word>();
    case Op::Not: return best_step<Primitive<Op::Not>, Word, Word>();
    default: return shared_step<T>(op);
  }
}

template <class Entry>
void lookup(const Step& step, const Register* registers, size_t blocks) {
  const auto* table = reinterpret_cast<const Entry*>(registers[step.in[0]].data);
  const auto* codes = reinterpret_cast<const uint8_t*>(registers[step.in[1]].data);
  auto* out = reinterpret_cast<Entry*>(registers[step.out].data);
  if constexpr (kHasSimd && sizeof(Entry) == 1) {
    // Each shuffle serves the 16 codes that share their high bits, and gives 0 for the others.
    const hn::CappedTag<uint8_t, kBlock> tag;
    for (size_t i = 0; i < blocks * kBlock; i += hn::Lanes(tag)) {
      auto code = hn::LoadU(tag, codes + i);
      auto found = hn::Zero(tag);
      HWY_UNROLL(16)
      for (int first = 0; first < 256; first += 16) {
        const auto index = hn::And(hn::SaturatedAdd(code, hn::Set(tag, 0x70)), hn::Set(tag, 0x8F));
        found = hn::Or(found, hn::TableLookupBytesOr0(hn::LoadDup128(tag, table + first), index));
        code = hn::Sub(code, hn::Set(tag, 16));
      }
      hn::StoreU(found, tag, out + i);
    }
  } else {
    HWY_UNROLL(8)
    for (size_t i = 0; i < blocks * kBlock; ++i) out[i] = table[codes[i]];
  }
}

template <Op kOp, class T>
void accumulate(void* lanes, const void* values, size_t count) {
  auto* HWY_RESTRICT into = static_cast<T*>(lanes);
  const auto* HWY_RESTRICT from = static_cast<const T*>(values);
  HWY_UNROLL(4)
  for (size_t i = 0; i < count; ++i) into[i] = Primitive<kOp>::apply(into[i], from[i]);
}

template <Op kOp, class T>
uint64_t fold(void* lanes, size_t count) {
  auto* const level = static_cast<T*>(lanes);
  for (; count > 1; count /= 2) {
    size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    const hn::ScalableTag<T> tag;
    for (; i + Simd<T>::kLanes <= count / 2; i += Simd<T>::kLanes) {
      const auto low = hn::LoadU(tag, level + 2 * i);
      const auto high = hn::LoadU(tag, level + 2 * i + Simd<T>::kLanes);
      store(Primitive<kOp>::apply(Simd<T>(hn::ConcatEven(tag, high, low)),
                                  Simd<T>(hn::ConcatOdd(tag, high, low))),
            level + i);
    }
#endif
    for (; i < count / 2; ++i) level[i] = Primitive<kOp>::apply(level[2 * i], level[2 * i + 1]);
  }
  return to_bits(*level);
}

template <Op kOp, class T>
constexpr Reducer kReducer{accumulate<kOp, T>, fold<kOp, T>};

template <class Visitor>
StepFunction with_size(int bytes, Visitor visit) {
  if (bytes > 2) return bytes == 8 ? visit(uint64_t{}) : visit(uint32_t{});
  return bytes == 2 ? visit(uint16_t{}) : visit(uint8_t{});
}

}  // namespace

StepFunction find_primitive(Op op, DType from, DType to) {
  if (op == Op::Lookup) return size_of(to) == 1 ? lookup<uint8_t> : lookup<uint16_t>;
  return with_machine_type(op == Op::Select ? to : from, [&]<class From>(From) HWY_ATTR {
    if (op != Op::Convert) return typed_step<From>(op);
    return with_machine_type(to, []<class To>(To) HWY_ATTR -> StepFunction {
      return plain_step<Primitive<Op::Convert>, To, From>;
    });
  });
}

StepFunction find_pair(Op first, DType from, Op second, DType to) {
  using F = float;
  using U = uint32_t;
  if (from == DType::Float32 && first == Op::Mul && second == Op::Add) {
    return best_step<Pair<Op::Mul, Op::Add>, F, F, F, F>();
  }
  if (from == DType::Float32 && first == Op::Mul && second == Op::Mul) {
    return best_step<Pair<Op::Mul, Op::Mul>, F, F, F, F>();
  }
  if (from == DType::UInt32 && first == Op::Shr && second == Op::Xor) {
    return best_step<Pair<Op::Shr, Op::Xor>, U, U, U, U>();
  }
  if (second != Op::Select || size_of(to) != 4) return nullptr;
  if (from == DType::Float32 && first == Op::Lt) {
    return best_step<Pair<Op::Lt, Op::Select>, U, F, F, U, U>();
  }
  if (from == DType::UInt32 && first == Op::Ne) {
    return best_step<Pair<Op::Ne, Op::Select>, U, U, U, U, U>();
  }
  return nullptr;
}

StepFunction find_resize(int from_bytes, int to_bytes) {
  return with_size(from_bytes, [&]<class From>(From) HWY_ATTR {
    return with_size(to_bytes, []<class To>(To) HWY_ATTR -> StepFunction {
      if constexpr (kHasSimd && std::is_same_v<Held<From>, Held<To>>) {
        return simd_step<Primitive<Op::Convert>, To, From>;
      } else {
        return plain_step<Primitive<Op::Convert>, To, From>;
      }
    });
  });
}

Reducer find_reducer(Op op, DType type) {
  const bool wide = size_of(type) == 8;
  if (op != Op::Sum) return wide ? kReducer<Op::Max, uint64_t> : kReducer<Op::Max, uint32_t>;
  if (!is_float(type)) return kReducer<Op::Add, uint64_t>;
  return wide ? kReducer<Op::Add, double> : kReducer<Op::Add, float>;
}

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

StepFunction primitive_step(Target target, Op op, DType from, DType to) {
  return LANEWISE_ON_TARGET(target, find_primitive)(op, from, to);
}

StepFunction paired_step(Target target, Op first, DType from, Op second, DType to) {
  return LANEWISE_ON_TARGET(target, find_pair)(first, from, second, to);
}

StepFunction resize_step(Target target, int from_bytes, int to_bytes) {
  return LANEWISE_ON_TARGET(target, find_resize)(from_bytes, to_bytes);
}

Reducer reducer(Target target, Op op, DType type) {
  return LANEWISE_ON_TARGET(target, find_reducer)(op, type);
}

}  // namespace lanewise::cpu
#endif
