// The steps for primitives.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/primitives.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "backends/cpu/simd-inl.h"
#include "backends/cpu/primitive-inl.h"
// clang-format on

/// A pack's lanes past the end of a tensor hold stale values, which must not trap.
struct IntegerDivision {
  template <class T>
  static T apply(T a, T b) {
    return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a / b;
  }
};

/// The cast toward zero, from a float to an integer type.
template <class To>
struct Truncation {
  template <class From>
  static To apply(From x) {
    using Limits = std::numeric_limits<To>;
    constexpr auto kLowest = static_cast<From>(Limits::min());
    constexpr From kPast = 2 * static_cast<From>(To{1} << (Limits::digits - 1));
    const auto whole = static_cast<To>(x < kPast ? std::max(x, kLowest) : 0);
    return x >= kPast ? Limits::max() : whole;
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

using Bytes = hn::CappedTag<uint8_t, kPack>;

/// A shuffle serves 16 entries, and the codes' high bits choose among the shuffles.
template <int kEntries>
hn::Vec<Bytes> look_up(const uint8_t* table, hn::Vec<Bytes> codes) {
  const Bytes tag;
  if constexpr (kEntries == 16) {
    return hn::TableLookupBytes(hn::LoadDup128(tag, table), hn::And(codes, hn::Set(tag, 15)));
  } else {
    return hn::IfThenElse(hn::TestBit(codes, hn::Set(tag, kEntries / 2)),
                          look_up<kEntries / 2>(table + kEntries / 2, codes),
                          look_up<kEntries / 2>(table, codes));
  }
}

/// Many tables only bound their codes, which takes two instructions rather than forty.
template <class Code>
bool bound_instead(const uint8_t* table, const uint8_t* codes, uint8_t* out, size_t count) {
  const hn::Rebind<Code, Bytes> tag;
  const auto end = [&](Code code) HWY_ATTR {
    return hn::Set(tag, static_cast<Code>(table[static_cast<uint8_t>(code)]));
  };
  const auto low = end(std::numeric_limits<Code>::min());
  const auto high = end(std::numeric_limits<Code>::max());
  const auto bounded = [&](hn::Vec<Bytes> x) HWY_ATTR {
    return hn::BitCast(Bytes(), hn::Min(hn::Max(hn::BitCast(tag, x), low), high));
  };
  auto code = hn::Iota(Bytes(), 0);
  for (size_t i = 0; i < kCodes; i += hn::Lanes(tag)) {
    if (!hn::AllTrue(Bytes(), hn::Eq(bounded(code), hn::LoadU(Bytes(), table + i)))) return false;
    code = hn::Add(code, hn::Set(Bytes(), hn::Lanes(tag)));
  }
  HWY_UNROLL(4)
  for (size_t i = 0; i < count; i += hn::Lanes(tag)) {
    hn::StoreU(bounded(hn::LoadU(Bytes(), codes + i)), Bytes(), out + i);
  }
  return true;
}

template <class Entry>
HWY_FLATTEN void lookup(const Step& step, const Register* registers, Packs packs, Ahead /*ahead*/) {
  const auto* table = reinterpret_cast<const Entry*>(registers[step.in[0]].data);
  const auto* codes = reinterpret_cast<const uint8_t*>(registers[step.in[1]].data);
  auto* out = reinterpret_cast<Entry*>(registers[step.out].data);
  const size_t count = packs.in_row * kPack;
  if constexpr (kHasSimd && sizeof(Entry) == 1) {
    if (bound_instead<int8_t>(table, codes, out, count)) return;
    if (bound_instead<uint8_t>(table, codes, out, count)) return;
    for (size_t i = 0; i < count; i += hn::Lanes(Bytes())) {
      hn::StoreU(look_up<kCodes>(table, hn::LoadU(Bytes(), codes + i)), Bytes(), out + i);
    }
  } else {
    HWY_UNROLL(8)
    for (size_t i = 0; i < count; ++i) out[i] = table[codes[i]];
  }
}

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

StepFunction find_truncation(DType from, DType to) {
  const auto step = [&]<class To>(To) HWY_ATTR -> StepFunction {
    return from == DType::Float32 ? plain_step<Truncation<To>, To, float>
                                  : plain_step<Truncation<To>, To, double>;
  };
  return with_size(size_of(to), [&]<class Word>(Word) HWY_ATTR {
    return is_signed(to) ? step(std::make_signed_t<Word>{}) : step(Word{});
  });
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

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

StepFunction primitive_step(Target target, Op op, DType from, DType to) {
  return LANEWISE_ON_TARGET(target, find_primitive)(op, from, to);
}

StepFunction truncation_step(Target target, DType from, DType to) {
  return LANEWISE_ON_TARGET(target, find_truncation)(from, to);
}

StepFunction resize_step(Target target, int from_bytes, int to_bytes) {
  return LANEWISE_ON_TARGET(target, find_resize)(from_bytes, to_bytes);
}

}  // namespace lanewise::cpu
#endif
