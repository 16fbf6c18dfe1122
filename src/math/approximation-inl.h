// What the approximations share: a float's layout, polynomials, cheap clamps and pairs.

template <class T>
struct Ieee {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  using SignedBits = std::make_signed_t<Bits>;

  static constexpr int kWidth = 8 * sizeof(T);
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr Bits kSign = std::bit_cast<Bits>(T(-0.0));
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  /// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
  static constexpr T kRounder = T(Bits{3} << (kFractionBits - 1));
};

/// A constant that differs between float32 and float64.
template <class T>
constexpr T by_precision(float for_float, double for_double) {
  return std::is_same_v<T, float> ? T(for_float) : T(for_double);
}

/// terms[0] + terms[1] x + terms[2] x^2 + ...
template <std::size_t First = 0, template <class> class V, class T, std::size_t N>
V<T> horner(V<T> x, const std::array<T, N>& terms) {
  if constexpr (First + 1 == N) {
    return V<T>(terms[First]);
  } else {
    return fma(horner<First + 1>(x, terms), x, V<T>(terms[First]));
  }
}

/// max(x, low), keeping NaN.
template <class V>
V no_less_than(V x, std::type_identity_t<V> low) {
  return select(x < low, low, x);
}

/// min(x, high), keeping NaN.
template <class V>
V no_more_than(V x, std::type_identity_t<V> high) {
  return select(x > high, high, x);
}

/// min(x, high) for a positive `high`, in one operation. A NaN may be lost.
template <template <class> class V, class T>
V<T> capped_by_bits(V<T> x, T high) {
  using Signed = typename Ieee<T>::SignedBits;
  return bit_cast<T>(min(bit_cast<Signed>(x), V<Signed>(std::bit_cast<Signed>(high))));
}

/// -0 below `low`, otherwise x. It ends the negative tail of x * gate(x), -inf included.
template <template <class> class V, class T>
V<T> zero_below(V<T> x, T low) {
  return select(x < low, V<T>(T(-0.0)), x);
}

/// x / divisor, where a GPU can do without its branch for the edges of the range. The divisor is at
/// least 1, and has a normal inverse. It is a power of two unless x is over 2^-100 in size and the
/// quotient is normal.
template <template <class> class V, class T>
V<T> moderate_quotient(V<T> x, V<T> divisor) {
  return x / divisor;
}

/// A non-negative `magnitude` with the sign of x.
template <template <class> class V, class T>
V<T> with_sign_of(V<T> magnitude, V<T> x) {
  using Bits = typename Ieee<T>::Bits;
  return bit_cast<T>(bit_cast<Bits>(magnitude) | (bit_cast<Bits>(x) & Ieee<T>::kSign));
}

/// -x if the top bit of `bits` is set, otherwise x.
template <template <class> class V, class T, class Bits>
V<T> flipped_by(V<T> x, V<Bits> bits) {
  return bit_cast<T>(bit_cast<Bits>(x) ^ (bits & Ieee<T>::kSign));
}

/// A power of two, with the low bits of `digits` for its fraction.
template <class T, template <class> class V, class Bits>
V<T> with_digits(T power, V<Bits> digits) {
  constexpr Bits kFraction = (Bits{1} << Ieee<T>::kFractionBits) - 1;
  return bit_cast<T>((digits & kFraction) | std::bit_cast<Bits>(power));
}

/// The float whose exponent field is the low bits of `field`, and whose fraction is zero.
template <class T, template <class> class V, class Bits>
V<T> from_exponent_field(V<Bits> field) {
  return bit_cast<T>(field << Bits{Ieee<T>::kFractionBits});
}

/// high + low, where `low` is what `high` has lost. It has nearly twice the digits of T.
template <template <class> class V, class T>
struct Pair {
  V<T> high;
  V<T> low;

  Pair times(V<T> factor) const {
    const V<T> product = high * factor;
    return {product, fma(low, factor, fma(high, factor, -product))};
  }

  Pair times(const Pair& factor) const {
    const Pair product = times(factor.high);
    return {product.high, fma(high, factor.low, product.low)};
  }

  /// For a term that is no larger than this, unless this is zero.
  Pair plus_smaller(V<T> term) const {
    const V<T> sum = high + term;
    return {sum, (term - (sum - high)) + low};
  }

  Pair plus_smaller(const Pair& term) const {
    const Pair sum = plus_smaller(term.high);
    return {sum.high, sum.low + term.low};
  }
};
