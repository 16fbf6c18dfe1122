// sin and cos, for arguments of any size.

// pi / 2 is the sum of these three, each of which is what the ones before it have lost.
template <class T>
inline constexpr std::array kHalfPi{T(1.5707963267948966),
                                    by_precision<T>(-4.371139e-8f, 6.123233995736766e-17),
                                    by_precision<T>(-1.7151245e-15f, -1.4973849048591698e-33)};

/// quadrant * pi / 2 + rest, with |rest| at most a little over pi / 4.
template <template <class> class V, class T>
struct Angle {
  V<typename Ieee<T>::Bits> quadrant;  ///< Only the lowest two bits count.
  V<T> rest;

  /// The sine of the angle that lies `quarters` of a turn further on.
  V<T> sine(typename Ieee<T>::Bits quarters) const {
    using Bits = typename Ieee<T>::Bits;
    const V<T> s = rest * rest;
    const V<T> odd = fma(rest * s, horner(s, kSinTerms<T>), rest);
    const V<T> even = fma(s, horner(s, kCosTerms<T>), V<T>(T(1)));
    const V<Bits> at = quadrant + quarters;
    return flipped_by(select((at & Bits{1}) == Bits{0}, odd, even),
                      at << Bits{Ieee<T>::kWidth - 2});
  }
};

/// Up to here three parts of pi / 2 leave enough digits, however near a multiple the angle is.
template <class T>
inline constexpr T kModerateAngle = by_precision<T>(0x1p20f, 0x1p40);

/// For an x from 0 to kModerateAngle. The first subtraction is exact.
template <template <class> class V, class T>
Angle<V, T> moderate_angle(V<T> x) {
  const V<T> rounded = fma(x, V<T>(T(0.6366197723675814)), V<T>(Ieee<T>::kRounder));
  const V<T> n = rounded - Ieee<T>::kRounder;
  for (const T part : kHalfPi<T>) x = fma(n, V<T>(-part), x);
  return {bit_cast<typename Ieee<T>::Bits>(rounded), x};
}

/// The upper word of a * b, from products of half words.
template <template <class> class V, class Bits>
V<Bits> upper_product(V<Bits> a, V<Bits> b) {
  constexpr Bits kHalf = 4 * sizeof(Bits);
  constexpr Bits kLow = (Bits{1} << kHalf) - 1;
  const V<Bits> first = (a >> kHalf) * (b & kLow) + (((a & kLow) * (b & kLow)) >> kHalf);
  const V<Bits> second = (a & kLow) * (b >> kHalf) + (first & kLow);
  return (a >> kHalf) * (b >> kHalf) + (first >> kHalf) + (second >> kHalf);
}

/// The three words of kTwoOverPiWords that start at its bit `first`.
template <class T, template <class> class V, class Bits>
std::array<V<Bits>, 3> two_over_pi_from(V<Bits> first) {
  constexpr auto& kWords = kTwoOverPiWords<T>;
  constexpr Bits kLast = Ieee<T>::kWidth - 1;
  const V<Bits> start = first & ~kLast;
  const V<Bits> shift = first & kLast;
  std::array<V<Bits>, 4> words{kWords[0], kWords[1], kWords[2], kWords[3]};
  for (std::size_t at = 1; at + words.size() <= kWords.size(); ++at) {
    const auto is_here = start == Bits(at * Ieee<T>::kWidth);
    for (std::size_t k = 0; k < words.size(); ++k) {
      words[k] = select(is_here, V<Bits>(kWords[at + k]), words[k]);
    }
  }
  for (std::size_t k = 0; k < 3; ++k) {
    words[k] = (words[k] << shift) | ((words[k + 1] >> Bits{1}) >> (kLast - shift));
  }
  return {words[0], words[1], words[2]};
}

/// For a finite x above kModerateAngle, by Payne and Hanek's method.
///
/// x is an integer times a power of two, so the leading bits of 2 / pi add only whole turns to
/// x * 2 / pi. The next three words give that product in fixed point, as two words: two bits of
/// quadrant, and a fraction. No float32 cancels more than 30 of its bits, and no float64 62.
template <template <class> class V, class T>
Angle<V, T> large_angle(V<T> x) {
  using F = Ieee<T>;
  using Bits = typename F::Bits;
  constexpr Bits kWidth = F::kWidth;
  constexpr Bits kDigits = F::kFractionBits;
  constexpr Bits kUnit = Bits{1} << kDigits;

  const V<Bits> bits = bit_cast<Bits>(x);
  const V<Bits> integer = (bits & (kUnit - 1)) | kUnit;
  const auto window = two_over_pi_from<T>((bits >> kDigits) - (F::kBias + kDigits + 2 - kWidth));
  const V<Bits> carried = upper_product(integer, window[2]);
  const V<Bits> low = integer * window[1] + carried;
  // Half a quadrant more makes the top bits the nearest quadrant.
  const V<Bits> high = integer * window[0] + upper_product(integer, window[1]) +
                       select(low < carried, V<Bits>(Bits{1}), V<Bits>(Bits{0})) +
                       (Bits{1} << (kWidth - 3));

  // The fraction goes into three floats, as their digits.
  constexpr T kStep = std::numeric_limits<T>::epsilon();
  constexpr Bits kSpare = kWidth - 2 - kDigits;
  const V<T> first = with_digits(T(1), high >> kSpare) - T(1.5);
  const V<Bits> middle = (high << (kDigits - kSpare)) | (low >> (kWidth + kSpare - kDigits));
  const V<T> second = with_digits(kStep, middle) - kStep;
  const V<T> third =
      with_digits(kStep * kStep, low << (2 * kDigits - kWidth - kSpare)) - kStep * kStep;
  const Pair<V, T> fraction = Pair<V, T>{first, third}.plus_smaller(second);
  const Pair<V, T> rest = fraction.times(Pair<V, T>{kHalfPi<T>[0], kHalfPi<T>[1]});
  return {high >> (kWidth - 2), rest.high + rest.low};
}

template <unsigned Quarters, template <class> class V, class T>
V<T> sine_of_large(V<T> x) {
  return select(x == Ieee<T>::kInfinity, V<T>(std::numeric_limits<T>::quiet_NaN()),
                large_angle(x).sine(Quarters));
}

/// sin(|x| + Quarters * pi / 2).
template <unsigned Quarters, template <class> class V, class T>
V<T> sine_of_magnitude(V<T> x) {
  x = abs(x);
  return seldom<sine_of_large<Quarters, V, T>>(x > kModerateAngle<T>, x,
                                               moderate_angle(x).sine(Quarters));
}

/// Worst error: 1.7 ULP in float32, 1.5 in float64.
template <template <class> class V, class T>
V<T> sin(V<T> x) {
  return flipped_by(sine_of_magnitude<0>(x), bit_cast<typename Ieee<T>::Bits>(x));
}

/// Worst error: 1.9 ULP in float32, 1.5 in float64.
template <template <class> class V, class T>
V<T> cos(V<T> x) {
  return sine_of_magnitude<1>(x);
}
