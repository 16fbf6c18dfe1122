// Logarithms.

/// 2^n (1 + f), for an integer n and 1 + f between sqrt(1/2) and sqrt(2).
template <template <class> class V, class T>
struct LogParts {
  V<T> n;
  V<T> f;

  V<T> log() const { return fma(n, V<T>(kLn2<T>), fma(horner(f, kLog1pTerms<T>), f * f, f)); }
};

/// For a positive finite x. Adding the distance from sqrt(1/2) to 1 to its bits carries into the
/// exponent at just that cut.
template <template <class> class V, class T>
LogParts<V, T> split_log(V<T> x) {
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
  return {n, bit_cast<T>((bits & (kUnit - 1)) + kCut) - T(1)};
}

/// `y` if x is positive and finite, and otherwise what any logarithm of x is.
template <template <class> class V, class T>
V<T> with_log_limits(V<T> x, V<T> y) {
  const V<T> outside =
      select(x == T(0), V<T>(-Ieee<T>::kInfinity), V<T>(std::numeric_limits<T>::quiet_NaN()));
  return select(x > T(0), select(x == Ieee<T>::kInfinity, x, y), outside);
}

/// Worst error: 1.2 ULP in float32, 1.3 in float64.
template <template <class> class V, class T>
V<T> log(V<T> x) {
  return with_log_limits(x, split_log(x).log());
}

/// Exact at the powers of two. Worst error: 1.4 ULP in float32, 0.9 in float64.
template <template <class> class V, class T>
V<T> log2(V<T> x) {
  const auto [n, f] = split_log(x);
  const V<T> rest = f * fma(f * kLog2e<T>, horner(f, kLog1pTerms<T>), V<T>(kLog2eRest<T>));
  return with_log_limits(x, n + fma(f, V<T>(kLog2e<T>), rest));
}

/// Worst error: 1.3 ULP in float32, 1.3 in float64.
///
/// The logarithm of the rounded 1 + x, and its slope times what that rounding lost.
template <template <class> class V, class T>
V<T> log1p(V<T> x) {
  const V<T> sum = x + T(1);
  const auto [n, f] = split_log(sum);
  const V<T> rest = fma(horner(f, kLog1pTerms<T>), f * f, (x - (sum - T(1))) / sum);
  return select(sum == T(1), x, with_log_limits(sum, fma(n, V<T>(kLn2<T>), f + rest)));
}
