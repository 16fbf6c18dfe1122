// The value type on which the templates of src/math run as SIMD code, and the loops of a step.
// Included inside each target's namespace.

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr bool kHasSimd = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;

template <class Word>
struct SimdMask {
  hn::Mask<hn::ScalableTag<Word>> raw;

  friend HWY_ATTR SimdMask operator&(SimdMask a, SimdMask b) { return {hn::And(a.raw, b.raw)}; }
  friend HWY_ATTR SimdMask operator|(SimdMask a, SimdMask b) { return {hn::Or(a.raw, b.raw)}; }
  friend HWY_ATTR SimdMask operator^(SimdMask a, SimdMask b) { return {hn::Xor(a.raw, b.raw)}; }
  friend HWY_ATTR SimdMask operator!(SimdMask a) { return {hn::Not(a.raw)}; }
};

template <class T>
struct Simd {
  using Tag = hn::ScalableTag<T>;
  using Mask = SimdMask<WordOf<T>>;
  static constexpr bool kIsFloat = std::is_floating_point_v<T>;
  static constexpr size_t kLanes = hn::MaxLanes(Tag());

  hn::Vec<Tag> raw;

  Simd(hn::Vec<Tag> vector) : raw(vector) {}
  Simd(T value) : raw(hn::Set(Tag(), value)) {}

  static Mask mask(hn::Mask<Tag> on) { return {hn::RebindMask(hn::RebindToUnsigned<Tag>(), on)}; }

  friend HWY_ATTR Simd operator+(Simd a, Simd b) { return hn::Add(a.raw, b.raw); }
  friend HWY_ATTR Simd operator-(Simd a, Simd b) { return hn::Sub(a.raw, b.raw); }
  friend HWY_ATTR Simd operator*(Simd a, Simd b) { return hn::Mul(a.raw, b.raw); }
  friend HWY_ATTR Simd operator/(Simd a, Simd b) { return hn::Div(a.raw, b.raw); }
  friend HWY_ATTR Simd operator&(Simd a, Simd b) { return hn::And(a.raw, b.raw); }
  friend HWY_ATTR Simd operator|(Simd a, Simd b) { return hn::Or(a.raw, b.raw); }
  friend HWY_ATTR Simd operator^(Simd a, Simd b) { return hn::Xor(a.raw, b.raw); }
  friend HWY_ATTR Simd operator~(Simd a) { return hn::Not(a.raw); }
  friend HWY_ATTR Simd operator<<(Simd a, Simd b) { return hn::Shl(a.raw, b.raw); }
  friend HWY_ATTR Simd operator>>(Simd a, Simd b) { return hn::Shr(a.raw, b.raw); }
  friend HWY_ATTR Simd operator<<(Simd a, T b) { return hn::ShiftLeftSame(a.raw, b); }
  friend HWY_ATTR Simd operator>>(Simd a, T b) { return hn::ShiftRightSame(a.raw, b); }
  friend HWY_ATTR Simd sqrt(Simd a) { return hn::Sqrt(a.raw); }
  friend HWY_ATTR Simd abs(Simd a) { return hn::Abs(a.raw); }
  friend HWY_ATTR Simd min(Simd a, Simd b) { return hn::Min(a.raw, b.raw); }
  friend HWY_ATTR Simd max(Simd a, Simd b) { return hn::Max(a.raw, b.raw); }
  friend HWY_ATTR Simd fma(Simd a, Simd b, Simd c) { return hn::MulAdd(a.raw, b.raw, c.raw); }
  friend HWY_ATTR Simd operator-(Simd a) {
    if constexpr (kIsFloat) return hn::Neg(a.raw);
    return T(0) - a;
  }

  friend HWY_ATTR Mask operator==(Simd a, Simd b) { return mask(hn::Eq(a.raw, b.raw)); }
  friend HWY_ATTR Mask operator<(Simd a, Simd b) { return mask(hn::Lt(a.raw, b.raw)); }
  friend HWY_ATTR Mask operator>(Simd a, Simd b) { return b < a; }
  friend HWY_ATTR Mask operator>=(Simd a, Simd b) { return b <= a; }
  // Highway's own Ne is false for NaN on x86.
  friend HWY_ATTR Mask operator!=(Simd a, Simd b) { return !(a == b); }
  friend HWY_ATTR Mask operator<=(Simd a, Simd b) {
    if constexpr (kIsFloat) return mask(hn::Le(a.raw, b.raw));
    return !(b < a);
  }
  friend HWY_ATTR Simd select(Mask on, Simd a, Simd b) {
    return hn::IfThenElse(hn::RebindMask(Tag(), on.raw), a.raw, b.raw);
  }
};

template <class To, class From>
Simd<To> bit_cast(Simd<From> x) {
  return hn::BitCast(hn::ScalableTag<To>(), x.raw);
}

template <class To, class From>
Simd<To> convert(Simd<From> x) {
  if constexpr (Simd<To>::kIsFloat == Simd<From>::kIsFloat) {
    return bit_cast<To>(x);
  } else {
    return hn::ConvertTo(hn::ScalableTag<To>(), x.raw);
  }
}

/// Elements of 1 and 2 bytes are zero-extended to 32 bits.
template <class Stored>
using Held = std::conditional_t<sizeof(Stored) < 4, uint32_t, Stored>;

template <class Stored>
Simd<Held<Stored>> load(const Stored* from) {
  const hn::ScalableTag<Held<Stored>> tag;
  const auto stored = hn::LoadU(hn::Rebind<Stored, decltype(tag)>(), from);
  if constexpr (sizeof(Stored) < 4) {
    return hn::PromoteTo(tag, stored);
  } else {
    return stored;
  }
}

template <class Stored>
void store(Simd<Held<Stored>> x, Stored* to) {
  const hn::Rebind<Stored, hn::ScalableTag<Held<Stored>>> tag;
  if constexpr (sizeof(Stored) < 4) {
    hn::StoreU(hn::DemoteTo(tag, bit_cast<int32_t>(x).raw), tag, to);
  } else {
    hn::StoreU(x.raw, tag, to);
  }
}

/// Calls `block(out, in...)` with pointers to each block of a step's registers.
template <class Out, class... In, class Block, size_t... K>
HWY_INLINE void for_blocks(const Step& step, const Register* registers, size_t blocks, Block block,
                           std::index_sequence<K...> /*operands*/) {
  std::array<Register, sizeof...(In)> in{registers[step.in[K]]...};
  auto* out = reinterpret_cast<Out*>(registers[step.out].data);
  for (; blocks > 0; --blocks, out += kBlock) {
    block(out, reinterpret_cast<const In*>(in[K].data)...);
    ((in[K].data += in[K].advance), ...);
  }
}

/// The step that applies `Lanes::apply` to vectors.
template <class Lanes, class Out, class... In>
HWY_FLATTEN void simd_step(const Step& step, const Register* registers, size_t blocks) {
  const auto block = [](Out* out, const In*... in) HWY_ATTR {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kBlock; i += Simd<Held<Out>>::kLanes) {
      store<Out>(Lanes::apply(load(in + i)...), out + i);
    }
  };
  for_blocks<Out, In...>(step, registers, blocks, block, std::index_sequence_for<In...>());
}

/// The same on single values, for mixed widths and the portable target. The compiler vectorizes it.
template <class Lanes, class Out, class... In>
HWY_FLATTEN void plain_step(const Step& step, const Register* registers, size_t blocks) {
  const auto block = [](Out* out, const In*... in) HWY_ATTR {
    std::array<Out, kBlock> results;  // `out` may be one of the inputs
    for (size_t i = 0; i < kBlock; ++i) results[i] = static_cast<Out>(Lanes::apply(in[i]...));
    std::copy(results.begin(), results.end(), out);
  };
  for_blocks<Out, In...>(step, registers, blocks, block, std::index_sequence_for<In...>());
}
