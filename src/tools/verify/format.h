// How each type lays out its bits.
#pragma once

#include "lanewise/verify.h"

namespace lanewise::verify {

enum class Specials : uint8_t {
  None,
  Ieee,
  NanOnly,          // The all-ones magnitude is NaN.
  NanForMinusZero,  // The sign bit alone is NaN.
};

struct Format {
  DType type;
  Bits sign;  // The top bit, in unsigned types too. For an unsigned float, the one above it.
  Bits mask;
  Bits largest;  // The bits of the largest finite value.
  Specials specials = Specials::None;
  int mantissa_bits = 0;
  int min_exponent = 0;  // Of a normal number.

  /// Its values are the positive powers of two.
  constexpr bool is_exponent() const { return type == DType::Float8E8M0FNU; }

  constexpr Bits nan() const { return specials == Specials::NanForMinusZero ? sign : sign - 1; }

  constexpr bool is_nan(Bits bits) const {
    switch (specials) {
      case Specials::Ieee: return (bits & ~sign) > largest + 1;
      case Specials::NanOnly: return (bits & ~sign) > largest;
      case Specials::NanForMinusZero: return bits == sign;
      default: return false;
    }
  }

  constexpr bool is_infinite(Bits bits) const {
    return specials == Specials::Ieee && (bits & ~sign) == largest + 1;
  }

  constexpr bool is_subnormal(Bits bits) const {
    return !is_exponent() && (bits & ~sign) != 0 && (bits & ~sign) >> mantissa_bits == 0;
  }
};

/// Written out again, and not read from the library's table, so that a mistake there shows.
constexpr Format describe(DType type) {
  const Bits sign = Bits{1} << (8 * size_of(type) - 1);
  const Bits mask = sign | (sign - 1);
  auto floating = [&](int mantissa_bits, int bias, Bits largest, Specials specials) {
    return Format{type, sign, mask, largest, specials, mantissa_bits, 1 - bias};
  };
  switch (type) {
    case DType::Bool: return {type, sign, mask, 1};
    case DType::Float16: return floating(10, 15, 0x7BFF, Specials::Ieee);
    case DType::BFloat16: return floating(7, 127, 0x7F7F, Specials::Ieee);
    case DType::Float32: return floating(23, 127, 0x7F7FFFFF, Specials::Ieee);
    case DType::Float64: return floating(52, 1023, 0x7FEFFFFFFFFFFFFF, Specials::Ieee);
    case DType::Float8E4M3FN: return floating(3, 7, 0x7E, Specials::NanOnly);
    case DType::Float8E5M2: return floating(2, 15, 0x7B, Specials::Ieee);
    case DType::Float8E4M3FNUZ: return floating(3, 8, 0x7F, Specials::NanForMinusZero);
    case DType::Float8E5M2FNUZ: return floating(2, 16, 0x7F, Specials::NanForMinusZero);
    case DType::Float8E8M0FNU: return {type, 0x100, 0xFF, 0xFE, Specials::NanOnly, 0, -127};
    case DType::Float4E2M1FN: return {type, 0x8, 0xF, 0x7, Specials::None, 1, 0};
    case DType::Int8:
    case DType::Int16:
    case DType::Int32:
    case DType::Int64: return {type, sign, mask, sign - 1};
    case DType::UInt8:
    case DType::UInt16:
    case DType::UInt32:
    case DType::UInt64: break;
  }
  return {type, sign, mask, mask};
}

inline const Format& format_of(DType type) {
  static constexpr auto formats = [] {
    std::array<Format, kDTypeCount> all{};
    for (int i = 0; i < kDTypeCount; ++i) all[i] = describe(static_cast<DType>(i));
    return all;
  }();
  return formats[detail::index_of(type, kDTypeCount, "dtype")];
}

/// Refuses a cast with a field that is no enumerator.
void check(const Cast& cast);

/// The finite values of a type. For an integer type the smallest normal number is 1.
struct Limits {
  Real lowest;
  Real largest;
  Real smallest_normal;
};
const Limits& limits_of(DType type);

Bits load(const void* array, DType type, size_t index);
void store(void* array, DType type, size_t index, Bits bits);

}  // namespace lanewise::verify
