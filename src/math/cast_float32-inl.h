// The short conversions to and from float32. Float arithmetic does the variable shifts, but never
// where a flushed subnormal would change the result. Part of cast-inl.h.

inline constexpr uint32_t kFloat32Sign = 0x80000000u;
inline constexpr uint32_t kFloat32Infinity = 0x7F800000u;
/// 2^-127, which is subnormal in float32.
inline constexpr uint32_t kSmallestE8M0 = 0x00400000u;

/// From a float of at most 16 bits. Exact.
template <template <class> class V>
V<uint32_t> widen_to_float32(V<uint32_t> bits, DType type) {
  using U = V<uint32_t>;
  if (type == DType::BFloat16) return bits << 16u;
  const U nan = uint32_t(float_format(DType::Float32).nan_code());
  const FloatFormat from = float_format(type);
  if (from.is_exponent_only()) {
    return select(bits == uint32_t(from.nan_code()), nan, max(bits << 23u, U(kSmallestE8M0)));
  }
  const uint32_t padding = 23 - from.mantissa_bits;
  const uint32_t rebias = float32_bits_of(from, 0);

  // Read every code as normal. An IEEE format goes by way of the top of float32's range, where its
  // infinity and NaNs are float32's; the ones that put it there also cover its sign.
  const uint32_t top = kFloat32Infinity - (uint32_t(from.overflow_code()) << padding);
  const V<float> normal =
      from.has_infinity()
          ? bit_cast<float>((bits << padding) | top) *
                std::bit_cast<float>(std::bit_cast<uint32_t>(1.0f) + rebias - top)
          : bit_cast<float>(((bits & uint32_t(from.magnitude_mask())) << padding) + rebias);

  // That misreads a subnormal x as (x + min_normal) / 2. Undoing it lowers no other value.
  const float min_normal = std::bit_cast<float>(float32_bits_of(from, from.min_normal_code()));
  const V<float> subnormal = fma(normal, V<float>(2.0f), V<float>(-min_normal));
  const U magnitude = min(bit_cast<uint32_t>(normal), bit_cast<uint32_t>(subnormal));
  const U result = magnitude | ((bits << uint32_t(31 - from.sign_position())) & kFloat32Sign);
  if (from.has_infinity() || !from.has_nan()) return result;

  const U code = from.has_negative_zero() ? bits & uint32_t(from.magnitude_mask()) : bits;
  return select(code == uint32_t(from.nan_code()), nan, result);
}

/// Clamps to [lowest, highest], which lie on either side of zero. NaN goes to one of them.
template <template <class> class V>
V<uint32_t> clamp_float32_bits(V<uint32_t> bits, float lowest, float highest) {
  // The negative floats are on top in unsigned order, and the positive ones in signed order.
  const V<int32_t> raised =
      bit_cast<int32_t>(min(bits, V<uint32_t>(std::bit_cast<uint32_t>(lowest))));
  return bit_cast<uint32_t>(min(raised, V<int32_t>(std::bit_cast<int32_t>(highest))));
}

/// The exponents match, so a carry out of the low half rounds subnormals and overflows too.
template <template <class> class V>
V<uint32_t> float32_to_bfloat16(V<uint32_t> bits, CastSpec spec, V<uint32_t> noise) {
  constexpr FloatFormat to = float_format(DType::BFloat16);
  constexpr float largest = std::bit_cast<float>(float32_bits_of(to, to.largest_code()));
  const V<float> x = bit_cast<float>(bits);
  if (spec.saturate) bits = clamp_float32_bits(bits, -largest, largest);
  switch (spec.rounding) {
    case Rounding::NearestEven: bits = bits + 0x7FFFu + ((bits >> 16u) & 1u); break;
    case Rounding::TowardZero: break;
    case Rounding::Up: bits = bits + (~spread_top_bit(bits) & 0xFFFFu); break;
    case Rounding::Down: bits = bits + (spread_top_bit(bits) & 0xFFFFu); break;
    case Rounding::Stochastic: bits = bits + (noise >> 16u); break;
  }
  return select(x == x, bits, V<uint32_t>(uint32_t(to.nan_code()) << 16u)) >> 16u;
}

/// Whether a magnitude with this fraction rounds away from zero.
template <template <class> class V>
auto noise_carries(V<float> fraction, V<uint32_t> noise) {
  return convert<uint32_t>(fraction * 0x1p32f) > ~noise;
}

/// The code of a magnitude that is at most the value of `to.overflow_code()`. A directed mode
/// truncates.
template <template <class> class V>
V<uint32_t> float32_magnitude_to_code(V<uint32_t> magnitude, FloatFormat to, Rounding rounding,
                                      V<uint32_t> noise) {
  using U = V<uint32_t>;
  const uint32_t dropped = 23 - to.mantissa_bits;
  const uint32_t min_normal = float32_bits_of(to, to.min_normal_code());
  const U binade = max(magnitude & kFloat32Infinity, U(min_normal));

  // The code is ((binade - min_normal) >> dropped) + the magnitude in units of the spacing.
  if (rounding == Rounding::NearestEven) {
    // Adding a float whose last bit is one spacing rounds, and leaves the units in the low bits.
    // Its own low bits supply the constant term, which is even and so does not disturb ties.
    const U rounder = binade + ((dropped << 23) + (-(min_normal >> dropped) & 0xFFFFu));
    const U sum = bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(rounder));
    return (sum + (binade >> dropped)) & 0xFFFFu;
  }
  const U inverse_spacing = U(uint32_t(2 * 127 + to.mantissa_bits) << 23) - binade;
  const V<float> units = bit_cast<float>(magnitude) * bit_cast<float>(inverse_spacing);
  const V<int32_t> whole = convert<int32_t>(units);
  const U code = bit_cast<uint32_t>(whole) + ((binade - min_normal) >> dropped);
  if (rounding != Rounding::Stochastic) return code;
  return select(noise_carries(units - convert<float>(whole), noise), code + 1u, code);
}

template <template <class> class V>
V<uint32_t> float32_to_e8m0(V<uint32_t> bits, CastSpec spec, V<uint32_t> noise) {
  using U = V<uint32_t>;
  constexpr FloatFormat to = float_format(DType::Float8E8M0FNU);
  // Stretch the top binade of the subnormals, so that it has a mantissa like any other.
  const U magnitude = max(bits & ~kFloat32Sign, U(kSmallestE8M0));
  U code = min(magnitude, (magnitude - kSmallestE8M0) << 1u);
  if (spec.rounding == Rounding::NearestEven) code = code + 0x400000u;
  if (spec.rounding == Rounding::Up) code = code + 0x7FFFFFu;
  if (spec.rounding == Rounding::Stochastic) code = code + (noise >> 9u);
  code = code >> 23u;
  if (spec.saturate) code = min(code, U(uint32_t(to.largest_code())));
  // In unsigned order, the NaNs and the negative values are those above infinity.
  code = select(bits > kFloat32Infinity, U(uint32_t(to.nan_code())), code);
  return select(bits == kFloat32Sign, U(0u), code);
}

/// As a function of the magnitude, the code is the lowest of four lines. Adding 2^23 rounds each.
/// A GPU has twice the units for this arithmetic that it has for the bits of the general way.
template <template <class> class V>
V<uint32_t> float32_to_nearest_e2m1(V<uint32_t> bits) {
  using U = V<uint32_t>;
  const V<float> x = bit_cast<float>(bits);
  const U below_two = bit_cast<uint32_t>(fma(abs(x), V<float>(2.0f), V<float>(0x1p23f)));
  const U below_four = bit_cast<uint32_t>(abs(x) + (0x1p23f + 2));
  const U above_four = bit_cast<uint32_t>(fma(abs(x), V<float>(0.5f), V<float>(0x1p23f + 4)));
  const U largest = std::bit_cast<uint32_t>(0x1p23f + 7);
  const U code = min(min(below_two, below_four), min(above_four, largest));
  return select(x == x, (code & 7u) | ((bits >> 28u) & ~7u), U(0u));
}

/// To float16 or a narrower float with a sign.
template <template <class> class V>
V<uint32_t> float32_to_small_float(V<uint32_t> bits, CastSpec spec, V<uint32_t> noise) {
  using U = V<uint32_t>;
  const FloatFormat to = float_format(spec.to);
  const bool directed =
      spec.rounding != Rounding::NearestEven && spec.rounding != Rounding::Stochastic;
  const U magnitude = bits & ~kFloat32Sign;

  // Clamping the input settles overflow. Rounding away from zero is truncating the float32 just
  // below and taking the next code, so a directed mode can stop just short of the limit.
  uint32_t limit = float32_bits_of(to, spec.saturate ? to.largest_code() : to.overflow_code());
  if (directed && !spec.saturate) limit -= 1;
  U code = min(magnitude, U(limit));
  if (spec.rounding == Rounding::Up || spec.rounding == Rounding::Down) {
    const U away = min((spec.rounding == Rounding::Up ? ~bits : bits) >> 31u, magnitude);
    code = float32_magnitude_to_code(code - away, to, spec.rounding, noise) + away;
  } else {
    code = float32_magnitude_to_code(code, to, spec.rounding, noise);
  }

  // Infinity and NaN took the limit's code, which is not always theirs.
  const V<float> x = bit_cast<float>(bits);
  const uint32_t overflow = uint32_t(to.overflow_code()), nan = uint32_t(to.nan_code());
  if (directed && !spec.saturate) {
    code = select(bit_cast<int32_t>(magnitude) < int32_t(kFloat32Infinity), code, U(overflow));
  }
  const U sign = bits >> uint32_t(31 - to.sign_position());
  if (!to.has_nan()) return select(x == x, attach_sign(code, sign, to), U(nan));
  if (spec.saturate || to.has_infinity()) code = select(x == x, code, U(nan));
  return attach_sign(code, sign, to);
}

/// Rounds a float in int32's range. With `narrow` it is below 2^22, and only the low 22 bits of the
/// result count.
template <template <class> class V>
V<int32_t> round_float32_to_int32(V<uint32_t> bits, bool narrow, Rounding rounding,
                                  V<uint32_t> noise) {
  const V<float> x = bit_cast<float>(bits);
  if (rounding == Rounding::NearestEven) {
    if (narrow) return bit_cast<int32_t>(x + 0x1.8p23f);
    const V<float> rounder =
        bit_cast<float>((bits & kFloat32Sign) | std::bit_cast<uint32_t>(0x1p23f));
    return convert<int32_t>(select(abs(x) < 0x1p23f, (x + rounder) - rounder, x));
  }
  const V<int32_t> whole = convert<int32_t>(x);
  if (rounding == Rounding::TowardZero) return whole;

  // The directed modes compare bits, which tells a subnormal from zero on any device.
  const V<float> truncated = convert<float>(whole);
  const V<int32_t> zero = 0;
  if (rounding == Rounding::Up) {
    const auto above = bit_cast<int32_t>(bits) > bit_cast<int32_t>(abs(truncated));
    return whole + select(above, V<int32_t>(1), zero);
  }
  if (rounding == Rounding::Down) {
    const auto below = bits > (bit_cast<uint32_t>(truncated) | kFloat32Sign);
    return whole + select(below, V<int32_t>(-1), zero);
  }
  const auto away = noise_carries(abs(x - truncated), noise);
  return whole + select(away, bit_cast<int32_t>(spread_top_bit(bits) | 1u), zero);
}

/// To an integer type whose values are all int32's.
template <template <class> class V>
V<uint32_t> float32_to_integer(V<uint32_t> bits, CastSpec spec, V<uint32_t> noise) {
  using U = V<uint32_t>;
  const IntegerRange range = integer_range(spec.to);
  const bool narrow = spec.to != DType::Int32;
  const float highest = narrow ? float(range.highest) : 0x1.fffffep30f;
  const V<float> x = bit_cast<float>(bits);

  // The bounds are whole, so clamping can come first. In unsigned order, one comparison finds both
  // the negative values and the NaNs.
  const U clamped =
      is_signed(spec.to)
          ? select(x == x, clamp_float32_bits(bits, float(range.lowest), highest), U(0u))
          : select(bits > kFloat32Infinity, U(0u), min(bits, U(std::bit_cast<uint32_t>(highest))));
  const U value = bit_cast<uint32_t>(round_float32_to_int32(clamped, narrow, spec.rounding, noise));
  return narrow ? truncate_integer(value, spec.to)
                : select(x > highest, U(uint32_t(range.highest)), value);
}
