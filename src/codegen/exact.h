// Correctly rounded operations, subnormals included, from a flawed device's own.
//
// Each takes its operands apart into a significand near 1 and an exponent, computes where nothing
// can underflow, and puts the result together in integer arithmetic.
#pragma once

#include <limits>

#include "ir/traced.h"

namespace lanewise::traced {

template <class T>
class Exact {
 public:
  using F = Traced<T>;

  /// Beside a number of this size, a subnormal is less than half a unit in the last place.
  static constexpr T kSmall = std::numeric_limits<T>::min() * 8 / std::numeric_limits<T>::epsilon();

  explicit Exact(bool has_fused_fma) : has_fused_fma_(has_fused_fma) {}

  /// For operands whose product neither overflows nor underflows.
  F moderate_fma(F a, F b, F c) const {
    return has_fused_fma_ ? fma(a, b, c) : product_plus(a, b, c).rounded;
  }

  F multiply_add(F a, F b, F c) const {
    const Parts x = take_apart(a), y = take_apart(b), z = take_apart(c);
    const I exponent = x.exponent + y.exponent;
    // Further below the product, c only breaks ties. Further above, it is the result.
    constexpr Signed kFarBelow = -2 * kFraction - 4, kFarAbove = kFraction + 5;
    const I gap = z.exponent - exponent;
    const F addend = z.significand * power_of_two(min(max(gap, I(kFarBelow)), I(kFarAbove)));
    const F product = x.significand * y.significand;
    const Mask is_negligible = (product == T(0)) | ((gap > kFarAbove) & (abs(product) < kInfinity));
    return select(is_negligible & !is_special(c), c,
                  put_together(product_plus(x.significand, y.significand, addend), exponent));
  }

  F multiply(F a, F b) const {
    const Parts x = take_apart(a), y = take_apart(b);
    return put_together(two_product(x.significand, y.significand), x.exponent + y.exponent);
  }

  /// For operands below kSmall.
  static F add_small(F a, F b) {
    const auto enlarged = [](F small) {
      const Parts x = take_apart(small);
      return x.significand * power_of_two(max(x.exponent + kBias, I(-kFraction)));
    };
    return put_together({enlarged(a) + enlarged(b), T(0)}, -kBias);
  }

  F divide(F a, F b) const {
    const Parts x = take_apart(a), y = take_apart(b);
    const auto rest = [&](F q) { return moderate_fma(-q, y.significand, x.significand); };
    const F rough = x.significand / y.significand;
    F near = rough;
    for (int step = 0; step < kNewtonSteps; ++step) near = near + rest(near) / y.significand;

    // The quotient is this or a neighbour, whichever leaves less. There are no ties.
    const F beyond = rest(near) * y.significand;
    const F other = from(bits(near) + select(differ_in_sign(beyond, near), U(~Word{0}), U(1)));
    const F quotient = select(abs(rest(other)) < abs(rest(near)), other, near);
    return select(
        is_special(rough), rough,
        put_together({quotient, rest(quotient) * y.significand}, x.exponent - y.exponent));
  }

  F square_root(F a) const {
    const Parts x = take_apart(a);
    const F square = x.significand * power_of_two(x.exponent & 1);
    F near = sqrt(square);
    for (int step = 0; step < kNewtonSteps; ++step) {
      near = near + moderate_fma(-near, near, square) / (near + near);
    }
    // Tuckerman's test: a root is right if the square lies between its products with its
    // neighbours.
    const F above = from(bits(near) + 1), below = from(bits(near) - 1);
    const F root = select(moderate_fma(-near, above, square) > T(0), above,
                          select(moderate_fma(-near, below, square) > T(0), near, below));
    return select(x.significand < T(0), F(std::numeric_limits<T>::quiet_NaN()),
                  select(is_special(a), a, root * power_of_two(x.exponent >> 1)));
  }

  static Mask compare(Op op, F a, F b) {
    const auto rank = [](F x) {
      const I size = bit_cast<Signed>(magnitude(x));
      return select(bit_cast<Signed>(x) < 0, -size, size);
    };
    const Mask ordered = (a == a) & (b == b);
    const Mask holds = Mask::make(op, rank(a).id, rank(b).id);
    return op == Op::Ne ? holds | !ordered : holds & ordered;
  }

  static Mask is_positive(F x) { return bits(x) - 1 < kField; }
  static Mask is_negative(F x) { return bits(x) - (kSign + 1) < kField; }
  static Mask is_subnormal(F x) { return bits(x) * 2 - 2 < 2 * kUnit - 2; }

 private:
  using Word = WordOf<T>;
  using Signed = std::make_signed_t<Word>;
  using U = Traced<Word>;
  using I = Traced<Signed>;

  static constexpr Signed kFraction = std::numeric_limits<T>::digits - 1;
  static constexpr Signed kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr Word kUnit = Word{1} << kFraction;
  static constexpr Word kSign = std::bit_cast<Word>(T(-0.0));
  static constexpr Word kOne = std::bit_cast<Word>(T(1));
  static constexpr Word kField = std::bit_cast<Word>(kInfinity);
  static constexpr int kNewtonSteps = sizeof(T) / 4;

  /// The significand's magnitude is in [1, 2). Zero, infinity and NaN are their own significands.
  struct Parts {
    F significand;
    I exponent;
  };

  struct Rounded {
    F rounded;
    F lost;
  };

  static U bits(F x) { return bit_cast<Word>(x); }
  static F from(U word) { return bit_cast<T>(word); }
  static U magnitude(F x) { return bits(x) & ~kSign; }
  static I field(F x) { return bit_cast<Signed>(magnitude(x) >> kFraction); }
  static Mask is_special(F x) { return magnitude(x) - 1 >= kField - 1; }
  static Mask differ_in_sign(F a, F b) { return (bits(a) ^ bits(b)) >= kSign; }
  static F power_of_two(I n) { return from(bit_cast<Word>(n + kBias) << kFraction); }

  static Parts take_apart(F x) {
    // Under the exponent of 1, a subnormal's digits can be freed by a subtraction.
    const Mask is_tiny = magnitude(x) < kUnit;
    const F normal = select(is_tiny, from(bits(x) | kOne) - from((bits(x) & kSign) | kOne), x);
    return {select(is_special(x), x, from((bits(normal) & ~kField) | kOne)),
            field(normal) - select(is_tiny, I(2 * kBias - 1), I(kBias))};
  }

  /// x times 2^exponent. The sign of what x has lost keeps a subnormal from being rounded twice.
  static F put_together(Rounded x, I exponent) {
    const I target = field(x.rounded) + exponent;
    const U normal = magnitude(x.rounded) + (bit_cast<Word>(exponent) << kFraction);

    const U nudge = select(differ_in_sign(x.lost, x.rounded), U(~Word{0}), U(1));
    const U digits =
        (((bits(x.rounded) & (kUnit - 1)) | kUnit) << 2) + select(x.lost == T(0), U(0), nudge);
    const U dropped = bit_cast<Word>(min(max(3 - target, I(3)), I(kFraction + 5)));
    const U subnormal =
        (digits + (U(1) << (dropped - 1)) - 1 + ((digits >> dropped) & 1)) >> dropped;

    const U result = select(target > 2 * kBias, U(kField), select(target > 0, normal, subnormal));
    return select(is_special(x.rounded), x.rounded, from(result | (bits(x.rounded) & kSign)));
  }

  static Rounded two_sum(F a, F b) {
    const F sum = a + b;
    const F from_b = sum - a;
    return {sum, (a - (sum - from_b)) + (b - from_b)};
  }

  /// Dekker's product. The halves are cut in the bits, which cannot overflow.
  Rounded two_product(F a, F b) const {
    const F product = a * b;
    if (has_fused_fma_) return {product, fma(a, b, -product)};
    constexpr Word kHalf = Word{1} << kFraction / 2;
    const auto upper = [](F x) { return from((bits(x) + kHalf) & ~(2 * kHalf - 1)); };
    const F a_high = upper(a), a_low = a - a_high, b_high = upper(b), b_low = b - b_high;
    return {product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low};
  }

  /// Boldo and Melquiond's fma: the two small terms are added with rounding to odd.
  Rounded product_plus(F a, F b, F c) const {
    const Rounded product = two_product(a, b);
    const Rounded sum = two_sum(product.rounded, c);
    const Rounded rest = two_sum(sum.lost, product.lost);
    const U inward = (bits(rest.rounded) ^ bits(rest.lost)) >> (8 * sizeof(T) - 1);
    const F odd = select(rest.lost == T(0), rest.rounded, from((bits(rest.rounded) - inward) | 1));
    const Rounded result = two_sum(sum.rounded, odd);
    // The plain sum has the right sign of zero, and the right infinity.
    return {select(abs(rest.rounded) > T(0), result.rounded, sum.rounded), result.lost};
  }

  bool has_fused_fma_;
};

}  // namespace lanewise::traced
