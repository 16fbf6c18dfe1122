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
    const auto mask = hn::RebindMask(Tag(), on.raw);
    // AVX2 blends integers by the byte, which GCC does not simplify as it does and, or and not.
    if constexpr (HWY_TARGET == HWY_AVX2 && !kIsFloat) {
      return hn::IfVecThenElse(hn::VecFromMask(Tag(), mask), a.raw, b.raw);
    }
    return hn::IfThenElse(mask, a.raw, b.raw);
  }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
// x86's minimum and maximum give their second operand unless the first is beyond it.
template <class T>
Simd<T> no_less_than(Simd<T> x, std::type_identity_t<Simd<T>> low) {
  return max(low, x);
}

template <class T>
Simd<T> no_more_than(Simd<T> x, std::type_identity_t<Simd<T>> high) {
  return min(high, x);
}
#endif

template <class To, class From>
Simd<To> bit_cast(Simd<From> x) {
  return hn::BitCast(hn::ScalableTag<To>(), x.raw);
}

template <class To, class From>
Simd<To> convert(Simd<From> x) {
  if constexpr (Simd<To>::kIsFloat == Simd<From>::kIsFloat) {
    return bit_cast<To>(x);
  } else if constexpr (std::is_same_v<To, uint32_t>) {
    return bit_cast<To>(convert<int32_t>(select(x < 0x1p31f, x, x - 0x1p32f)));
#if HWY_TARGET == HWY_AVX2
  } else if constexpr (std::is_same_v<To, int32_t>) {
    // Highway would correct the values out of range, which no caller has.
    return hn::Vec256<int32_t>{_mm256_cvttps_epi32(x.raw.raw)};
#endif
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

template <class Stored, class Vector, size_t kCount>
void store_pack(const Vector (&vectors)[kCount], Stored* to) {
#if HWY_TARGET == HWY_AVX2
  // Highway narrows one vector at a time, which takes two or three shuffles for each.
  if constexpr (sizeof(Stored) < 4) {
    const __m256i low = _mm256_packus_epi32(vectors[0].raw, vectors[1].raw);
    const __m256i high = _mm256_packus_epi32(vectors[2].raw, vectors[3].raw);
    auto* const out = reinterpret_cast<__m256i*>(to);
    if constexpr (sizeof(Stored) == 2) {
      _mm256_storeu_si256(out, _mm256_permute4x64_epi64(low, 0xD8));
      return _mm256_storeu_si256(out + 1, _mm256_permute4x64_epi64(high, 0xD8));
    }
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_storeu_si256(out,
                               _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
  }
#endif
  HWY_UNROLL(16)
  for (size_t k = 0; k < kCount; ++k) store<Stored>(vectors[k], to + k * (kPack / kCount));
}

/// Into L2 only, which can wait for several times as many lines as L1.
HWY_INLINE HWY_MAYBE_UNUSED void prefetch(Ahead& ahead) {
  __builtin_prefetch(ahead.data, 0, 2);
  __builtin_prefetch(ahead.data + ahead.advance / 2, 0, 2);
  ahead.data += ahead.advance;
}

/// Calls `pack(out, in...)` with pointers to each pack of a step's registers.
template <class Out, class... In, class Pack, size_t... K>
HWY_INLINE void for_packs(const Step& step, const Register* registers, Packs packs, Ahead ahead,
                          Pack pack, std::index_sequence<K...> /*operands*/) {
  std::array<Register, sizeof...(In)> in{registers[step.in[K]]...};
  Register out = registers[step.out];
  for (; packs.rows > 0; --packs.rows) {
    for (size_t left = packs.in_row; left > 0; --left, out.data += kPack * sizeof(Out)) {
      prefetch(ahead);
      pack(reinterpret_cast<Out*>(out.data), reinterpret_cast<const In*>(in[K].data)...);
      ((in[K].data += in[K].advance), ...);
    }
    out.data += out.gap;
    ((in[K].data += in[K].gap), ...);
  }
}

/// The step that applies `Lanes::apply` to vectors.
template <class Lanes, class Out, class... In>
HWY_FLATTEN void simd_step(const Step& step, const Register* registers, Packs packs, Ahead ahead) {
  const auto pack = [](Out* out, const In*... in) HWY_ATTR HWY_FLATTEN {
    // Storing last leaves the compiler free to interleave the vectors' long chains of latency.
    constexpr size_t kLanes = Simd<Held<Out>>::kLanes;
    // std::array's constructor would lack the target's attributes.
    hn::Vec<hn::ScalableTag<Held<Out>>> results[kPack / kLanes];
    HWY_UNROLL(16)
    for (size_t i = 0; i < kPack; i += kLanes)
      results[i / kLanes] = Lanes::apply(load(in + i)...).raw;
    store_pack(results, out);
  };
  for_packs<Out, In...>(step, registers, packs, ahead, pack, std::index_sequence_for<In...>());
}

/// The same on single values, for mixed widths and the portable target. The compiler vectorizes it.
template <class Lanes, class Out, class... In>
HWY_FLATTEN void plain_step(const Step& step, const Register* registers, Packs packs, Ahead ahead) {
  const auto pack = [](Out* out, const In*... in) HWY_ATTR {
    std::array<Out, kPack> results;  // `out` may be one of the inputs
    for (size_t i = 0; i < kPack; ++i) results[i] = static_cast<Out>(Lanes::apply(in[i]...));
    std::copy(results.begin(), results.end(), out);
  };
  for_packs<Out, In...>(step, registers, packs, ahead, pack, std::index_sequence_for<In...>());
}
