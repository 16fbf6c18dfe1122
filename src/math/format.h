// What a conversion needs to know about each element type.
#pragma once

#include <bit>
#include <cstdint>

#include "lanewise/dtype.h"

namespace lanewise {

struct CastSpec {
  DType from, to;
  Rounding rounding;
  bool saturate;

  bool operator==(const CastSpec&) const = default;
};

using detail::NonFinite;

/// A "code" is the bits of a magnitude. Codes count the format's values upward from zero.
struct FloatFormat {
  int exponent_bits, mantissa_bits, bias;
  NonFinite non_finite;

  constexpr bool has_infinity() const { return non_finite == NonFinite::Ieee; }
  constexpr bool has_nan() const { return non_finite != NonFinite::None; }
  /// Its values are the positive powers of two: no sign, no zero and no subnormals.
  constexpr bool is_exponent_only() const { return mantissa_bits == 0; }
  constexpr bool has_negative_zero() const {
    return non_finite != NonFinite::NanNegativeZero && !is_exponent_only();
  }

  constexpr int sign_position() const { return exponent_bits + mantissa_bits; }
  constexpr uint64_t sign_bit() const { return uint64_t{1} << sign_position(); }
  constexpr uint64_t magnitude_mask() const { return sign_bit() - 1; }
  constexpr uint64_t min_normal_code() const { return uint64_t{1} << mantissa_bits; }

  /// Infinity, or NaN where there is none. In every format it follows the largest finite value.
  constexpr uint64_t overflow_code() const {
    if (has_infinity()) return sign_bit() - min_normal_code();
    return non_finite == NonFinite::NanAllOnes ? magnitude_mask() : sign_bit();
  }
  constexpr uint64_t largest_code() const { return overflow_code() - 1; }
  /// What a NaN becomes.
  constexpr uint64_t nan_code() const {
    if (!has_nan()) return 0;
    return has_infinity() ? overflow_code() | min_normal_code() >> 1 : overflow_code();
  }

  /// The exponents of the normal values, without the bias.
  constexpr int min_exponent() const { return is_exponent_only() ? -bias : 1 - bias; }
  constexpr int max_exponent() const {
    return static_cast<int>(largest_code() >> mantissa_bits) - bias;
  }
};

/// `type` is a float type.
constexpr FloatFormat float_format(DType type) {
  const detail::DTypeFacts& facts = detail::facts_of(type);
  return {facts.exponent_bits, facts.mantissa_bits, facts.bias, facts.non_finite};
}

constexpr bool is_exponent_only(DType type) {
  return is_float(type) && float_format(type).is_exponent_only();
}

/// The float32 bits of a normal code of a narrower format, read as a finite number.
constexpr uint32_t float32_bits_of(FloatFormat format, uint64_t code) {
  return static_cast<uint32_t>(code << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23);
}

/// The largest finite value of a float type.
constexpr double largest_value(DType type) {
  const FloatFormat format = float_format(type);
  const uint64_t rebias = static_cast<uint64_t>(1023 - format.bias) << 52;
  return std::bit_cast<double>((format.largest_code() << (52 - format.mantissa_bits)) + rebias);
}

/// The bits that an element occupies.
constexpr uint64_t element_mask(DType type) {
  return ~uint64_t{0} >> (64 - detail::facts_of(type).bits);
}

struct IntegerRange {
  int64_t lowest;
  uint64_t highest;
};

/// `type` is an integer type or bool.
constexpr IntegerRange integer_range(DType type) {
  if (type == DType::Bool) return {0, 1};
  if (is_unsigned(type)) return {0, element_mask(type)};
  const uint64_t highest = element_mask(type) >> 1;
  return {-static_cast<int64_t>(highest) - 1, highest};
}

/// Whether every value of `from` is a value of `to`.
constexpr bool is_exact(DType from, DType to) {
  if (is_exponent_only(to)) return from == to;
  if (!is_float(from)) {
    const IntegerRange source = integer_range(from);
    if (is_float(to)) return source.highest < 2 * float_format(to).min_normal_code();
    const IntegerRange target = integer_range(to);
    return source.lowest >= target.lowest && source.highest <= target.highest;
  }
  if (!is_float(to)) return false;
  const FloatFormat source = float_format(from), target = float_format(to);
  return source.mantissa_bits <= target.mantissa_bits &&
         source.max_exponent() <= target.max_exponent() &&
         source.min_exponent() - source.mantissa_bits >=
             target.min_exponent() - target.mantissa_bits &&
         (target.has_negative_zero() || !source.has_negative_zero()) &&
         (target.has_infinity() || !source.has_infinity());
}

}  // namespace lanewise
