// The oracle's casts: decode to an exact number, round once, encode. All in integers, so neither
// the host's conversions nor its floating-point mode have a say. Inline for the digests' sake.
#pragma once

#include <algorithm>
#include <bit>

#include "tools/verify/format.h"

namespace lanewise::verify {

/// If finite, exactly significand * 2^exponent.
struct Number {
  enum Kind : uint8_t { Finite, Infinite, NaN };
  Kind kind = Finite;
  bool negative = false;
  uint64_t significand = 0;
  int exponent = 0;

  /// floor(log2(magnitude)), unless it is zero.
  int binade() const { return exponent + 63 - std::countl_zero(significand); }
};

inline Number decode(const Format& format, Bits bits) {
  if (format.type == DType::Bool) return {Number::Finite, false, bits != 0};
  if (is_unsigned(format.type)) return {Number::Finite, false, bits};
  const bool negative = bits & format.sign;
  if (is_signed(format.type)) {
    return {Number::Finite, negative, negative ? -bits & format.mask : bits};
  }
  if (format.is_nan(bits)) return {Number::NaN};
  if (format.is_infinite(bits)) return {Number::Infinite, negative};
  if (format.is_exponent()) return {Number::Finite, false, 1, int(bits) + format.min_exponent};

  const uint64_t one = uint64_t{1} << format.mantissa_bits;
  const uint64_t mantissa = bits & (one - 1);
  const int field = static_cast<int>((bits & ~format.sign) >> format.mantissa_bits);
  const int lowest_exponent = format.min_exponent - format.mantissa_bits;
  if (field == 0) return {Number::Finite, negative, mantissa, lowest_exponent};
  return {Number::Finite, negative, one + mantissa, lowest_exponent + field - 1};
}

inline bool truncates(Rounding rounding, bool negative) {
  return rounding == Rounding::TowardZero || rounding == (negative ? Rounding::Up : Rounding::Down);
}

/// Rounds |x| / 2^unit, which must be under 2^64, to an integer.
inline uint64_t round_to_units(const Number& x, int unit, Rounding rounding, uint32_t noise) {
  const int dropped = unit - x.exponent;
  if (dropped <= 0) return x.significand << -dropped;

  // The fraction counts in 2^-64. Bits below that only matter for being there, so they set the
  // last.
  const uint64_t whole = dropped < 64 ? x.significand >> dropped : 0;
  const uint64_t fraction = dropped <= 64   ? x.significand << (64 - dropped)
                            : dropped < 128 ? (x.significand >> (dropped - 64)) | 1
                                            : 1;
  constexpr uint64_t half = uint64_t{1} << 63;
  switch (rounding) {
    case Rounding::NearestEven: return whole + (fraction > half || (fraction == half && whole % 2));
    case Rounding::Stochastic: return whole + ((fraction >> 32) + noise >= uint64_t{1} << 32);
    default: return whole + (fraction != 0 && !truncates(rounding, x.negative));
  }
}

inline Bits encode_integer(const Number& x, const Format& to, Rounding rounding, bool clamp,
                           uint32_t noise) {
  if (x.kind == Number::NaN || (x.kind == Number::Finite && x.significand == 0)) return 0;
  const bool huge = x.kind == Number::Infinite || x.binade() >= 64;
  uint64_t magnitude = huge ? UINT64_MAX : round_to_units(x, 0, rounding, noise);
  if (clamp) {
    const uint64_t most_negative = is_signed(to.type) ? to.sign : 0;
    magnitude = std::min(magnitude, x.negative ? most_negative : to.largest);
  }
  return (x.negative ? -magnitude : magnitude) & to.mask;
}

inline Bits encode_float(const Number& x, const Format& to, Rounding rounding, bool saturate,
                         uint32_t noise) {
  const Bits sign = x.negative ? to.sign : 0;
  auto zero = [&] { return to.specials == Specials::NanForMinusZero ? 0 : sign; };
  auto overflow = [&] {
    if (saturate || to.specials == Specials::None) return sign | to.largest;
    return to.specials == Specials::Ieee ? sign | (to.largest + 1) : to.nan();
  };
  if (x.kind == Number::NaN) return to.specials == Specials::None ? 0 : to.nan();
  if (x.kind == Number::Infinite) return overflow();
  if (x.significand == 0) return zero();

  // Magnitudes are numbered in order, so a carry out of the mantissa lands in the next binade.
  // No format has 2048 binades; the cap only keeps the shift within 64 bits.
  const int binade = std::max(x.binade(), to.min_exponent);
  const Bits binades_below = std::min(binade - to.min_exponent, 2048);
  const Bits magnitude = (binades_below << to.mantissa_bits) +
                         round_to_units(x, binade - to.mantissa_bits, rounding, noise);
  if (magnitude == 0) return zero();
  if (magnitude <= to.largest) return sign | magnitude;
  return truncates(rounding, x.negative) ? sign | to.largest : overflow();
}

/// A tie goes up: to two units of its binade, which is the even count.
inline Bits encode_exponent(const Number& x, const Format& to, Rounding rounding, bool saturate,
                            uint32_t noise) {
  if (x.kind == Number::Finite && x.significand == 0) return 0;
  if (x.kind == Number::NaN || x.negative) return to.nan();
  if (x.kind == Number::Infinite) return saturate ? to.largest : to.nan();
  if (x.binade() < to.min_exponent) return 0;
  const bool doubles = round_to_units(x, x.binade(), rounding, noise) == 2;
  const Bits code = x.binade() + doubles - to.min_exponent;
  if (code <= to.largest) return code;
  return saturate || truncates(rounding, false) ? to.largest : to.nan();
}

inline Bits encode(const Number& x, const Format& to, Rounding rounding, bool saturate,
                   uint32_t noise) {
  if (to.type == DType::Bool) return x.kind != Number::Finite || x.significand != 0;
  if (is_integer(to.type)) return encode_integer(x, to, rounding, saturate, noise);
  if (to.is_exponent()) return encode_exponent(x, to, rounding, saturate, noise);
  return encode_float(x, to, rounding, saturate, noise);
}

inline Bits convert(const Format& from, const Format& to, Rounding rounding, bool saturate,
                    Bits input, uint32_t noise) {
  const bool always_clamps = is_float(from.type) && is_integer(to.type);
  return encode(decode(from, input), to, rounding, saturate || always_clamps, noise);
}

/// MurmurHash3's finalizer, over a running hash and the next word.
constexpr uint32_t mix(uint32_t hash, uint32_t word) {
  uint32_t h = (hash + 0x9E3779B9u) ^ word;
  h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
  h = (h ^ (h >> 13)) * 0xC2B2AE35u;
  return h ^ (h >> 16);
}

constexpr uint32_t noise_word(uint64_t seed, uint32_t tensor_index, uint64_t element_index) {
  const uint32_t key = mix(mix(mix(0, uint32_t(seed)), uint32_t(seed >> 32)), tensor_index);
  return mix(mix(key, uint32_t(element_index >> 32)), uint32_t(element_index));
}

}  // namespace lanewise::verify
