// The error function.

/// erfc(a) in float64, for a from 0.7 up. It reaches zero, and may lose a NaN.
///
/// erfc(a) e^(a^2) falls like 1 / a. What is left after dividing that out is smooth in
/// t = (a - 3) / (a + 3), which maps the whole tail into (-1, 1).
template <template <class> class V>
V<double> erfc_tail(V<double> a) {
  a = capped_by_bits(a, 28.0);
  const V<double> shifted = a + 3.0;
  return horner((a - 3.0) / shifted, kErfcTailTerms) / shifted * exp(-(a * a));
}

/// Worst error: 2.5 ULP in float32, 1.3 in float64.
///
/// In float32 one formula covers every input: erf(a) = -expm1(log(erfc(a))), whose logarithm is
/// nearly a parabola through zero. In float64 that polynomial would cancel, so the centre and the
/// tail are separate.
template <template <class> class V, class T>
V<T> erf(V<T> x) {
  if constexpr (std::is_same_v<T, float>) {
    const V<T> a = no_more_than(abs(x), 4.0f);
    return with_sign_of(abs(expm1_in_range(-fma(a, horner(a, kErfExponentTerms), a))), x);
  } else {
    const V<T> center = fma(x, horner(x * x, kErfCenterTerms), x);
    return select(abs(x) > 1.0, with_sign_of(1.0 - erfc_tail(abs(x)), x), center);
  }
}
