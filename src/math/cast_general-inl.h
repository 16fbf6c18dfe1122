// Conversions in integer arithmetic alone. `Word` is the unsigned type that holds both the source
// and the result. Part of cast-inl.h.

template <class Word>
inline constexpr Word kTopBitIndex = std::numeric_limits<Word>::digits - 1;

template <class To, template <class> class V, class From>
V<To> resize_word(V<From> bits) {
  if constexpr (std::is_same_v<To, From>) {
    return bits;
  } else {
    return convert<To>(bits);
  }
}

/// All ones where the top bit is set, otherwise zero.
template <template <class> class V, class Word>
V<Word> spread_top_bit(V<Word> bits) {
  using Signed = std::make_signed_t<Word>;
  return bit_cast<Word>(bit_cast<Signed>(bits) >> Signed(kTopBitIndex<Word>));
}

/// An integer element's value, in two's complement over the whole word.
template <template <class> class V, class Word>
V<Word> extend_integer(V<Word> bits, DType type) {
  if (!is_signed(type) || size_of(type) == sizeof(Word)) return bits;
  const Word sign_bit = Word(integer_range(type).highest + 1);
  return (bits ^ sign_bit) - sign_bit;
}

template <template <class> class V, class Word>
V<Word> truncate_integer(V<Word> value, DType type) {
  return size_of(type) == sizeof(Word) ? value : value & Word(element_mask(type));
}

template <template <class> class V, class Word>
V<Word> integer_to_integer(V<Word> bits, CastSpec spec) {
  using Signed = std::make_signed_t<Word>;
  const IntegerRange from = integer_range(spec.from), to = integer_range(spec.to);
  V<Word> value = extend_integer(bits, spec.from);
  if (spec.saturate && from.lowest < to.lowest) {
    value = bit_cast<Word>(max(bit_cast<Signed>(value), V<Signed>(Signed(to.lowest))));
  }
  if (spec.saturate && from.highest > to.highest) {
    value = is_signed(spec.from)
                ? bit_cast<Word>(min(bit_cast<Signed>(value), V<Signed>(Signed(to.highest))))
                : min(value, V<Word>(Word(to.highest)));
  }
  return truncate_integer(value, spec.to);
}

/// A number whose significand's top bit is worth 2^exponent.
template <template <class> class V, class Word>
struct Unpacked {
  V<Word> negative;  // All ones or zero.
  V<Word> significand;
  V<std::make_signed_t<Word>> exponent;
};

/// Moves the leading one to the top bit.
template <template <class> class V, class Word>
Unpacked<V, Word> normalize_unpacked(Unpacked<V, Word> x) {
  using Signed = std::make_signed_t<Word>;
  for (Word step = 4 * sizeof(Word); step > 0; step /= 2) {
    const auto has_room = (x.significand >> Word(8 * sizeof(Word) - step)) == Word(0);
    x.significand = select(has_room, x.significand << step, x.significand);
    x.exponent = select(has_room, x.exponent - Signed(step), x.exponent);
  }
  return x;
}

template <template <class> class V, class Word>
Unpacked<V, Word> unpack_integer(V<Word> bits, DType type) {
  const V<std::make_signed_t<Word>> exponent = std::make_signed_t<Word>(kTopBitIndex<Word>);
  if (!is_signed(type)) return {Word(0), bits, exponent};
  const V<Word> value = extend_integer(bits, type);
  const V<Word> negative = spread_top_bit(value);
  return {negative, (value ^ negative) - negative, exponent};
}

/// Infinity and NaN come out as numbers above the format's range.
template <template <class> class V, class Word>
Unpacked<V, Word> unpack_float(V<Word> bits, FloatFormat format) {
  using Signed = std::make_signed_t<Word>;
  const Word mantissa_bits = format.mantissa_bits;
  const V<Word> code = bits & Word(format.magnitude_mask());
  const V<Word> biased = max(code >> mantissa_bits, V<Word>(Word(1)));
  const V<Word> significand = code - ((biased - Word(1)) << mantissa_bits);
  return {spread_top_bit(bits << Word(kTopBitIndex<Word> - format.sign_position())),
          significand << Word(kTopBitIndex<Word> - mantissa_bits),
          bit_cast<Signed>(biased) - Signed(format.bias)};
}

/// The significand over 2^count, rounded. `count` may exceed the width.
template <template <class> class V, class Word>
V<Word> round_significand(Unpacked<V, Word> x, V<Word> count, Rounding rounding,
                          V<uint32_t> noise) {
  constexpr Word top = kTopBitIndex<Word>;
  const V<Word> zero = Word(0), last = top;
  const V<Word> shift = min(count, last);
  const V<Word> whole = select(count > top, zero, x.significand >> shift);
  if (rounding == Rounding::TowardZero) return whole;
  if (rounding == Rounding::Up || rounding == Rounding::Down) {
    const V<Word> away = rounding == Rounding::Up ? ~x.negative : x.negative;
    return select((whole << shift) == x.significand, whole, whole - away);
  }

  // The leading bits of what was dropped, with one half at the top.
  const V<Word> distant = select(count > Word(2 * top + 1), zero, x.significand >> (count & top));
  const V<Word> fraction =
      select(count > top, distant, (x.significand << Word(1)) << (last - shift));
  const auto away = rounding == Rounding::NearestEven
                        ? (fraction | (whole & Word(1))) > Word(Word(1) << top)
                        : (fraction >> Word(top - 31)) > resize_word<Word>(~noise);
  return select(away, whole + Word(1), whole);
}

template <template <class> class V, class Word>
V<Word> pack_integer(Unpacked<V, Word> x, CastSpec spec, V<uint32_t> noise) {
  using Signed = std::make_signed_t<Word>;
  const IntegerRange range = integer_range(spec.to);
  const V<Signed> count = V<Signed>(Signed(kTopBitIndex<Word>)) - x.exponent;
  const V<Word> rounded = round_significand(x, bit_cast<Word>(count), spec.rounding, noise);
  const V<Word> limit = is_signed(spec.to) ? V<Word>(Word(range.highest)) - x.negative
                                           : ~x.negative & Word(range.highest);
  const V<Word> magnitude = select(count < Signed(0), limit, min(rounded, limit));
  return truncate_integer((magnitude ^ x.negative) - x.negative, spec.to);
}

/// The code of the rounded magnitude. `x` is normalized, or below the target's normal range.
template <template <class> class V, class Word>
V<Word> round_to_code(Unpacked<V, Word> x, CastSpec spec, V<uint32_t> noise) {
  using Signed = std::make_signed_t<Word>;
  const FloatFormat to = float_format(spec.to);
  const V<Signed> binade = max(x.exponent, V<Signed>(Signed(to.min_exponent())));
  const V<Signed> count = binade - x.exponent + Signed(kTopBitIndex<Word> - to.mantissa_bits);
  // The leading one adds the last step of the exponent, and a carry out of the mantissa one more.
  V<Word> code = (bit_cast<Word>(binade - Signed(to.min_exponent())) << Word(to.mantissa_bits)) +
                 round_significand(x, bit_cast<Word>(count), spec.rounding, noise);
  // Without a zero, the smallest value has code 0, and stands for all below it.
  if (to.is_exponent_only()) code = max(code, V<Word>(Word(1))) - Word(1);

  V<Word> limit = Word(to.overflow_code());
  if (spec.saturate || spec.rounding == Rounding::TowardZero) {
    limit = Word(to.largest_code());
  } else if (spec.rounding == Rounding::Up) {
    limit = limit + x.negative;
  } else if (spec.rounding == Rounding::Down) {
    limit = limit + ~x.negative;
  }
  return select(x.significand == Word(0), x.significand, min(code, limit));
}

/// `sign` has the sign at the format's position; its other bits are ignored.
template <template <class> class V, class Word>
V<Word> attach_sign(V<Word> code, V<Word> sign, FloatFormat format) {
  // The sum reaches the sign bit unless the code is zero.
  if (!format.has_negative_zero()) sign = sign & (code + Word(format.magnitude_mask()));
  return code | (sign & Word(format.sign_bit()));
}

/// A format without a sign has only NaN for what is below zero.
template <template <class> class V, class Word>
V<Word> with_sign_of(Unpacked<V, Word> x, V<Word> code, FloatFormat format) {
  if (!format.is_exponent_only()) return attach_sign(code, x.negative, format);
  return select((x.negative & x.significand) == Word(0), code, V<Word>(Word(format.nan_code())));
}

template <template <class> class V, class Word>
V<Word> integer_to_float(V<Word> bits, CastSpec spec, V<uint32_t> noise) {
  const Unpacked<V, Word> x = normalize_unpacked(unpack_integer(bits, spec.from));
  return with_sign_of(x, round_to_code(x, spec, noise), float_format(spec.to));
}

/// From float32 or float64 to any other float or any integer.
template <template <class> class V, class Word>
V<Word> ieee_to_any(V<Word> bits, CastSpec spec, V<uint32_t> noise) {
  const FloatFormat from = float_format(spec.from);
  const V<Word> magnitude = bits & Word(from.magnitude_mask());
  const Word infinity = Word(from.overflow_code());
  Unpacked<V, Word> x = unpack_float(bits, from);
  if (!is_float(spec.to)) {
    return select(magnitude > infinity, V<Word>(Word(0)), pack_integer(x, spec, noise));
  }

  const FloatFormat to = float_format(spec.to);
  if (to.min_exponent() < from.min_exponent()) x = normalize_unpacked(x);
  const V<Word> from_infinity = Word(spec.saturate ? to.largest_code() : to.overflow_code());
  V<Word> code = select(magnitude == infinity, from_infinity, round_to_code(x, spec, noise));
  const V<Word> nan = Word(to.nan_code());
  if (!to.has_nan()) return select(magnitude > infinity, nan, with_sign_of(x, code, to));
  return with_sign_of(x, select(magnitude > infinity, nan, code), to);
}
