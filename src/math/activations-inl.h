// The smooth activations and their piecewise-linear cousins.

/// Worst error: 2.6 ULP in float32, 2.7 in float64.
///
/// With x = n ln(2) / 2 + r, the first part has tanh (2^n - 1) / (2^n + 1), and the addition
/// formula joins it to a short series for tanh r. Near zero n is 0 and the series is the result.
template <template <class> class V, class T>
V<T> tanh(V<T> x) {
  constexpr T kSaturated = by_precision<T>(10, 20);
  x = no_more_than(no_less_than(x, -kSaturated), kSaturated);
  const V<T> rounder = Ieee<T>::kRounder + T(Ieee<T>::kBias);
  const V<T> rounded = fma(x, V<T>(2 * kLog2e<T>), rounder);
  const V<T> r = fma(rounded - rounder, V<T>(-kLn2<T> / 2), x);
  const V<T> s = r * r;
  const V<T> tanh_r = r * fma(horner(s, kTanhTerms<T>), s, V<T>(T(1)));
  const V<T> scale = from_exponent_field<T>(bit_cast<typename Ieee<T>::Bits>(rounded));
  const V<T> less = -(T(1) - scale);  // -0 when n is 0, so that a zero keeps its sign.
  const V<T> more = scale + T(1);
  return fma(more, tanh_r, less) / fma(less, tanh_r, more);
}

/// Worst error: 0.11 ULP of float16 or bfloat16, before rounding.
template <template <class> class V>
V<float> tanh_brief(V<float> x) {
  x = no_more_than(no_less_than(x, -5.0f), 5.0f);
  const V<float> s = x * x;
  return x * horner(s, kTanhBriefNumeratorTerms) / horner(s, kTanhBriefDenominatorTerms);
}

template <template <class> class V, class T, class Terms>
V<T> one_plus(const Exp2Parts<V, T>& power, const Terms& terms) {
  return fma(power.scale(), power.significand(terms), V<T>(T(1)));
}

/// Within plus or minus this, the power of two in e^x is normal.
template <class T>
inline constexpr T kLogisticRange = by_precision<T>(87, 708);

/// Clamps sigmoid's argument. At the low end e^-x is infinite, so the result is exactly zero.
template <template <class> class V, class T>
V<T> sigmoid_argument(V<T> x) {
  return no_more_than(no_less_than(x, -kExpOverflow<T>), kLogisticRange<T>);
}

/// Worst error: 2.5 ULP in float32, 2.4 in float64.
template <template <class> class V, class T>
V<T> sigmoid(V<T> x) {
  return T(1) / one_plus(split_exp<-1>(sigmoid_argument(x)), kExp2Terms<T>);
}

/// Worst error: 0.17 ULP of float16 or bfloat16, before rounding.
template <template <class> class V>
V<float> sigmoid_brief(V<float> x) {
  const auto power = split_exp2(sigmoid_argument(x), V<float>(-kLog2e<float>));
  return 1.0f / one_plus(power, kExp2BriefTerms);
}

/// Worst error: 2.4 ULP in float32, 2.5 in float64.
template <template <class> class V, class T>
V<T> silu(V<T> x) {
  x = zero_below(x, -kLogisticRange<T>);
  const auto power = split_exp<-1>(capped_by_bits(x, kLogisticRange<T>));
  return moderate_quotient(x, one_plus(power, kExp2Terms<T>));
}

/// Worst error: 0.21 ULP of float16 or bfloat16, before rounding.
template <template <class> class V>
V<float> silu_brief(V<float> x) {
  x = zero_below(x, -kLogisticRange<float>);
  const auto power = split_exp2(capped_by_bits(x, kLogisticRange<float>), V<float>(-kLog2e<float>));
  return moderate_quotient(x, one_plus(power, kExp2BriefTerms));
}

/// log(1 + e^(x + lost)), where `lost` is what the rounding of x has lost.
/// Worst error: 2.1 ULP in float32, 2.0 in float64.
/// That is relu(x) + log(1 + e^-|x|), and the power needs only one cut to suit log's polynomial.
template <template <class> class V, class T>
V<T> softplus(V<T> x, V<T> lost) {
  const auto is_positive = x > T(0);
  const V<T> exponent = no_less_than(-abs(x), kExpUnderflow<T>);
  lost = select(exponent > kExpUnderflow<T>, lost, V<T>(T(0)));
  auto parts = split_exp<1>(exponent, 2 * Ieee<T>::kBias);
  parts.fraction = fma(select(is_positive, -lost, lost), V<T>(kLog2e<T>), parts.fraction);
  const V<T> power = scaled_by_halves(parts.significand(kExp2Terms<T>), parts.field);

  const auto is_halved = power > T(0.414);
  const LogParts<V, T> sum{select(is_halved, V<T>(T(1)), V<T>(T(0))),
                           select(is_halved, (power - T(1)) * T(0.5), power)};
  const V<T> tail = sum.log();
  return select(is_positive, x + (tail + lost), tail);
}

/// Worst error: 2.5 ULP in float32, 2.2 in float64.
///
/// x tanh(log(1 + e^x)) is x / (w + 1 / (4 w)), with w = e^-x + 1/2. Far below zero only e^-x
/// counts. There it is scaled down, and the quotient with it, so that it cannot overflow.
template <template <class> class V, class T>
V<T> mish(V<T> x) {
  using Bits = typename Ieee<T>::Bits;
  x = no_less_than(x, by_precision<T>(-120, -752));
  const auto is_far = x < by_precision<T>(-64, -128);
  auto power = split_exp<-1>(capped_by_bits(x, T(40)));
  power.field = select(is_far, power.field - Bits{64}, power.field);
  const V<T> significand = power.significand(kExp2Terms<T>);
  const V<T> w = fma(power.scale(), significand, V<T>(T(0.5)));
  const V<T> quotient = x / fma(power.scale(), significand, T(0.25) / w + T(0.5));
  return select(is_far, quotient * T(0x1p-64), quotient);
}

/// x (1 + tanh u) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3), written as x / (1 + e^-2u), which
/// does not cancel for negative x.
template <template <class> class V, class T, class Terms>
V<T> gelu_tanh_with(V<T> x, const Terms& exp2_terms) {
  constexpr T kLinear = T(-2.302208198144325);   // -2 sqrt(2 / pi) log2(e)
  constexpr T kCubic = T(-0.1029432395800235);   // 0.044715 times that
  constexpr T kRange = by_precision<T>(10, 21);  // The power of two stays normal.
  x = zero_below(x, -kRange);
  const V<T> bounded = capped_by_bits(x, kRange);
  const V<T> slope = fma(bounded * bounded, V<T>(kCubic), V<T>(kLinear));
  return moderate_quotient(x, one_plus(split_exp2(bounded, slope), exp2_terms));
}

/// Worst error: 2.2 ULP in float32, 2.8 in float64; below -1, relative 6.6e-6 and 5.2e-14.
template <template <class> class V, class T>
V<T> gelu_tanh(V<T> x) {
  return gelu_tanh_with(x, kExp2Terms<T>);
}

/// Worst error: 0.21 ULP of float16 or bfloat16, before rounding.
template <template <class> class V>
V<float> gelu_tanh_brief(V<float> x) {
  return gelu_tanh_with(x, kExp2BriefTerms);
}

/// x Phi(x) in float32, as relu(x) + z Phi(z) with z = -|x|.
///
/// log2 Phi(z) is nearly a parabola, so Phi(z) = 2^(z slope - 1) with a nearly linear `slope` keeps
/// its relative accuracy down the whole tail.
template <template <class> class V, class Terms>
V<float> gelu_with(V<float> x, V<float> z, V<float> slope, const Terms& exp2_terms) {
  const auto phi = split_exp2(z, slope, Ieee<float>::kBias - 1);
  return fma(z * phi.scale(), phi.significand(exp2_terms), zero_below(x, 0.0f));
}

/// -|x|, stopped at -13, where the scale of Phi is exactly zero. A NaN is lost, but relu keeps it.
template <template <class> class V>
V<float> gelu_argument(V<float> x) {
  const V<std::uint32_t> lowest = std::bit_cast<std::uint32_t>(-13.0f);
  return bit_cast<float>(min(bit_cast<std::uint32_t>(x) | Ieee<float>::kSign, lowest));
}

/// Worst error: 2.2 ULP in float32, 2.1 in float64; below -1, relative 2.6e-5 and 6.7e-14.
template <template <class> class V, class T>
V<T> gelu(V<T> x) {
  if constexpr (std::is_same_v<T, float>) {
    // A polynomial this accurate would cancel in the tail. Here all terms of a sum share a sign.
    const V<T> z = gelu_argument(x);
    const V<T> bend = horner(z, kGeluNumeratorTerms) / horner(z, kGeluDenominatorTerms);
    return gelu_with(x, z, fma(z, bend, V<T>(kGeluIntercept)), kExp2Terms<T>);
  } else {
    x = zero_below(x, -40.0);
    const V<T> center = fma(x, horner(x * x, kGeluCenterTerms), V<T>(0.5));
    const V<T> tail = 0.5 * erfc_tail(abs(x) * 0.7071067811865476);
    return x * select(x < -1.0, tail, select(x > 1.0, 1.0 - tail, center));
  }
}

/// Worst error: 0.41 ULP of float16 or bfloat16, before rounding.
template <template <class> class V>
V<float> gelu_brief(V<float> x) {
  const V<float> z = gelu_argument(x);
  return gelu_with(x, z, horner(z, kGeluBriefTerms), kExp2BriefTerms);
}

/// Worst error: 1.4 ULP in float32, 1.4 in float64.
template <template <class> class V, class T>
V<T> hardsigmoid(V<T> x) {
  return no_more_than(no_less_than(x + T(3), T(0)), T(6)) * (T(1) / 6);
}

/// Worst error: 2.5 ULP in float32, 2.5 in float64.
template <template <class> class V, class T>
V<T> hardswish(V<T> x) {
  x = zero_below(x, T(-3));
  return x * (capped_by_bits(x + T(3), T(6)) * (T(1) / 6));
}
