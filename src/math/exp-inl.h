// exp, exp2 and expm1, and the argument reductions that the activations borrow.

// Each constant is a rounded value and what that rounding lost.
template <class T>
inline constexpr T kLog2e = T(1.4426950408889634);
template <class T>
inline constexpr T kLog2eRest = by_precision<T>(1.925963e-8f, 2.0355273740931033e-17);
template <class T>
inline constexpr T kLn2 = T(0.6931471805599453);
template <class T>
inline constexpr T kLn2Rest = by_precision<T>(-1.9046542e-9f, 2.3190468138462996e-17);

/// e^x overflows here, while x log2(e) still rounds to the exponent of infinity.
template <class T>
inline constexpr T kExpOverflow = by_precision<T>(89, 710);

/// e^x rounds to zero here.
template <class T>
inline constexpr T kExpUnderflow = by_precision<T>(-105, -746);

/// x 2^n, for a `field` of n plus two biases. 2^n is applied as two normal halves, so that the last
/// product alone rounds a subnormal result or overflows.
template <template <class> class V, class T, class Bits>
V<T> scaled_by_halves(V<T> x, V<Bits> field) {
  const V<Bits> half = field >> Bits{1};
  return x * from_exponent_field<T>(half) * from_exponent_field<T>(field - half);
}

/// 2^(n + fraction), for an integer n and |fraction| <= 1/2.
template <template <class> class V, class T>
struct Exp2Parts {
  V<typename Ieee<T>::Bits> field;  ///< n plus a bias, in the low bits.
  V<T> fraction;

  /// 2^n. One step past the normal range it is zero or infinity; further out it is meaningless.
  V<T> scale() const { return from_exponent_field<T>(field); }

  /// 2^fraction, from kExp2Terms or kExp2BriefTerms.
  template <class Terms>
  V<T> significand(const Terms& terms) const {
    return fma(horner(fraction, terms), fraction, V<T>(T(1)));
  }
};

/// Splits 2^(a b). The product is never rounded, so a large one loses nothing.
template <template <class> class V, class T>
Exp2Parts<V, T> split_exp2(V<T> a, V<T> b, int bias = Ieee<T>::kBias) {
  const V<T> rounder = Ieee<T>::kRounder + T(bias);
  const V<T> rounded = fma(a, b, rounder);
  return {bit_cast<typename Ieee<T>::Bits>(rounded), fma(a, b, rounder - rounded)};
}

/// Splits e^(Sign x).
template <int Sign, template <class> class V, class T>
Exp2Parts<V, T> split_exp(V<T> x, int bias = Ieee<T>::kBias) {
  const auto parts = split_exp2(x, V<T>(Sign * kLog2e<T>), bias);
  return {parts.field, fma(x, V<T>(Sign * kLog2eRest<T>), parts.fraction)};
}

/// Worst error: 1.1 ULP in float32, 1.0 in float64.
template <template <class> class V, class T>
V<T> exp(V<T> x) {
  x = no_more_than(no_less_than(x, kExpUnderflow<T>), kExpOverflow<T>);
  const auto parts = split_exp<1>(x, 2 * Ieee<T>::kBias);
  return scaled_by_halves(parts.significand(kExp2Terms<T>), parts.field);
}

/// Exact at the integers. Worst error: 0.9 ULP in float32, 0.8 in float64.
template <template <class> class V, class T>
V<T> exp2(V<T> x) {
  x = no_more_than(no_less_than(x, by_precision<T>(-151, -1076)), T(Ieee<T>::kBias + 1));
  const auto parts = split_exp2(x, V<T>(T(1)), 2 * Ieee<T>::kBias);
  return scaled_by_halves(parts.significand(kExp2Terms<T>), parts.field);
}

/// The bits of exp, in fewer steps. 2^n is made larger than it is, so that it stays normal.
template <template <class> class V, class T>
V<T> exp_of_nonpositive(V<T> x) {
  const auto parts =
      split_exp<1>(no_less_than(x, by_precision<T>(-105, -746)), Ieee<T>::kBias + 65);
  return parts.significand(kExp2Terms<T>) * parts.scale() * T(0x1p-65);
}

/// e^x - 1, for an x whose power of two is normal.
///
/// With x = n ln 2 + r this is 2^n (e^r - 1) + (2^n - 1). Near zero n is 0 and r is x itself, so
/// nothing cancels. `Wide` serves large x: it adds the rest of ln 2, which negative x never
/// feels, and returns half the value, so that 2^n cannot overflow before the result does.
template <bool Wide = false, template <class> class V, class T>
V<T> expm1_in_range(V<T> x) {
  const V<T> rounder = Ieee<T>::kRounder + T(Ieee<T>::kBias - (Wide ? 1 : 0));
  const V<T> rounded = fma(x, V<T>(kLog2e<T>), rounder);
  const V<T> n = rounded - rounder;
  V<T> r = fma(n, V<T>(-kLn2<T>), x);
  if constexpr (Wide) r = fma(n, V<T>(-kLn2Rest<T>), r);
  const V<T> scale = from_exponent_field<T>(bit_cast<typename Ieee<T>::Bits>(rounded));
  return fma(scale, fma(horner(r, kExpm1Terms<T>), r * r, r), scale - T(Wide ? 0.5 : 1));
}

/// Worst error: 1.6 ULP in float32, 1.9 in float64.
template <template <class> class V, class T>
V<T> expm1(V<T> x) {
  const V<T> bounded = no_more_than(no_less_than(x, T(-40)), kExpOverflow<T>);
  const V<T> half = expm1_in_range<true>(bounded);
  // Halving would cost a subnormal its last bit, and -0 its sign.
  return select(abs(x) < T(0x1p-60), x, half + half);
}
