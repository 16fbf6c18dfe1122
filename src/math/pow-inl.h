// Powers, as e^(y log x). The exponential magnifies the error of that product by its size, which is
// up to 745, so the logarithm and the product are pairs.

/// log x for a positive finite x, with about ten bits more than T has.
///
/// log(1 + f) is 2 atanh(t) = t (2 + s (2/3 + s P(s))), with t = f / (2 + f) and s = t^2.
template <template <class> class V, class T>
Pair<V, T> log_pair(V<T> x) {
  using Wide = Pair<V, T>;
  const auto [n, f] = split_log(x);
  const V<T> inverse = T(1) / (f + T(2));
  const V<T> rough = f * inverse;
  const Wide t{rough, fma(-rough, f, f - (rough + rough)) * inverse};
  const Wide s = t.times(t);

  const Wide two_thirds{T(2) / 3, by_precision<T>(-1.9868216e-8f, 3.700743415417188e-17)};
  const Wide inner = two_thirds.plus_smaller(s.high * horner(s.high, kAtanhTerms<T>));
  const Wide series = Wide{T(2), T(0)}.plus_smaller(s.times(inner)).times(t);
  return Wide{kLn2<T>, kLn2Rest<T>}.times(n).plus_smaller(series);
}

/// e^z. Only the last addition loses much, so a result that T can hold comes out exactly.
template <template <class> class V, class T>
V<T> exp_of_pair(Pair<V, T> z) {
  const V<T> high = no_more_than(no_less_than(z.high, kExpUnderflow<T>), kExpOverflow<T>);
  const V<T> rounder = Ieee<T>::kRounder + T(2 * Ieee<T>::kBias);
  const V<T> rounded = fma(high, V<T>(kLog2e<T>), rounder);
  const V<T> n = rounded - rounder;
  const V<T> r = fma(n, V<T>(-kLn2<T>), high);
  const V<T> low = fma(n, V<T>(-kLn2Rest<T>), select(high == z.high, z.low, V<T>(T(0))));

  const V<T> head = r + T(1);
  const V<T> tail = fma(horner(r, kExpm1Terms<T>), r * r, r - (head - T(1)));
  return scaled_by_halves(head + fma(head + tail, low, tail),
                          bit_cast<typename Ieee<T>::Bits>(rounded));
}

/// With C's special cases. Worst error: 0.8 ULP in float32, 0.8 in float64.
template <template <class> class V, class T>
V<T> pow(V<T> x, V<T> y) {
  using F = Ieee<T>;
  using Bits = typename F::Bits;
  // With such an exponent even the neighbours of 1 overflow or vanish.
  constexpr T kHuge = by_precision<T>(0x1p32f, 0x1p64);
  const V<T> size = abs(x);
  const V<T> bounded = no_more_than(no_less_than(y, -kHuge), kHuge);
  const auto is_ordinary = (size > T(0)) & (size < F::kInfinity);
  const V<T> limit = select((size < T(1)) ^ (y < T(0)), V<T>(T(0)), V<T>(F::kInfinity));
  const V<T> magnitude = select(is_ordinary, exp_of_pair(log_pair(size).times(bounded)), limit);

  // From kWhole on every float is an integer, and up to twice that its last bit is its parity.
  constexpr T kWhole = 1 / std::numeric_limits<T>::epsilon();
  const V<T> count = capped_by_bits(abs(y), 2 * kWhole);
  const V<T> rounder = select(count < kWhole, V<T>(kWhole), V<T>(T(0)));
  const V<T> rounded = count + rounder;
  const auto is_integer = rounded - rounder == count;
  const V<Bits> sign = bit_cast<Bits>(x) & (bit_cast<Bits>(rounded) << Bits{F::kWidth - 1});

  const auto is_invalid = (x != x) | (y != y) | (is_ordinary & (x < T(0)) & !is_integer);
  const V<T> result = select(is_invalid, V<T>(std::numeric_limits<T>::quiet_NaN()),
                             select(is_integer, flipped_by(magnitude, sign), magnitude));
  return select((x == T(1)) | (y == T(0)), V<T>(T(1)), result);
}
