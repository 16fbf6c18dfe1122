// The natural logarithm.

/// Worst error: 1.2 ULP in float32, 1.3 in float64.
///
/// With x = 2^n (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), log x is n ln 2 + log(1 + f).
/// Adding the distance from sqrt(1/2) to 1 to the bits carries into the exponent at just that cut.
template <template <class> class V, class T>
V<T> log(V<T> x) {
  using F = Ieee<T>;
  using Bits = typename F::Bits;
  constexpr Bits kUnit = Bits{1} << F::kFractionBits;
  constexpr Bits kCut = std::bit_cast<Bits>(T(0.7071067811865476));
  constexpr T kOffset = F::kRounder + F::kBias;

  const auto subnormal = x < std::numeric_limits<T>::min();
  const V<T> normal = x * select(subnormal, V<T>(T(kUnit)), V<T>(T(1)));
  const V<Bits> bits = bit_cast<Bits>(normal) + (std::bit_cast<Bits>(T(1)) - kCut);
  const V<T> n = bit_cast<T>((bits >> Bits{F::kFractionBits}) | std::bit_cast<Bits>(F::kRounder)) -
                 select(subnormal, V<T>(kOffset + F::kFractionBits), V<T>(kOffset));
  const V<T> f = bit_cast<T>((bits & (kUnit - 1)) + kCut) - T(1);
  const V<T> y = fma(n, V<T>(kLn2<T>), fma(horner(f, kLog1pTerms<T>), f * f, f));

  const V<T> outside =
      select(x == T(0), V<T>(-F::kInfinity), V<T>(std::numeric_limits<T>::quiet_NaN()));
  return select(x > T(0), select(x == F::kInfinity, x, y), outside);
}
