// The element types and the rounding modes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace lanewise {

enum class DType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3FN,
  Float8E5M2,
  Float8E4M3FNUZ,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
  /// Two to a byte: see Tensor.
  Float4E2M1FN,
};
inline constexpr int kDTypeCount = 19;

enum class Rounding : uint8_t { NearestEven, TowardZero, Up, Down, Stochastic };
inline constexpr int kRoundingCount = 5;

/// No part of the interface: the table that the functions below read.
namespace detail {

enum class Kind : uint8_t { Bool, Signed, Unsigned, Float };

/// How a float format spells the values that are not finite.
enum class NonFinite : uint8_t {
  Ieee,             // The top exponent holds infinity and the NaNs.
  NanAllOnes,       // No infinity; the top magnitude is NaN.
  NanNegativeZero,  // No infinity; the bits of -0 are NaN.
  None,             // Every code is a number.
};

struct DTypeFacts {
  DType type;
  std::string_view name;
  int bits;
  Kind kind;
  // A float's format. One without a mantissa has no sign and no zero either.
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  NonFinite non_finite = NonFinite::Ieee;
};

/// In the order of the enumerators.
inline constexpr std::array<DTypeFacts, kDTypeCount> kDTypes{{
    {DType::Bool, "bool", 8, Kind::Bool},
    {DType::Int8, "int8", 8, Kind::Signed},
    {DType::Int16, "int16", 16, Kind::Signed},
    {DType::Int32, "int32", 32, Kind::Signed},
    {DType::Int64, "int64", 64, Kind::Signed},
    {DType::UInt8, "uint8", 8, Kind::Unsigned},
    {DType::UInt16, "uint16", 16, Kind::Unsigned},
    {DType::UInt32, "uint32", 32, Kind::Unsigned},
    {DType::UInt64, "uint64", 64, Kind::Unsigned},
    {DType::Float16, "float16", 16, Kind::Float, 5, 10, 15},
    {DType::BFloat16, "bfloat16", 16, Kind::Float, 8, 7, 127},
    {DType::Float32, "float32", 32, Kind::Float, 8, 23, 127},
    {DType::Float64, "float64", 64, Kind::Float, 11, 52, 1023},
    {DType::Float8E4M3FN, "float8_e4m3fn", 8, Kind::Float, 4, 3, 7, NonFinite::NanAllOnes},
    {DType::Float8E5M2, "float8_e5m2", 8, Kind::Float, 5, 2, 15},
    {DType::Float8E4M3FNUZ, "float8_e4m3fnuz", 8, Kind::Float, 4, 3, 8, NonFinite::NanNegativeZero},
    {DType::Float8E5M2FNUZ, "float8_e5m2fnuz", 8, Kind::Float, 5, 2, 16,
     NonFinite::NanNegativeZero},
    {DType::Float8E8M0FNU, "float8_e8m0fnu", 8, Kind::Float, 8, 0, 127, NonFinite::NanAllOnes},
    {DType::Float4E2M1FN, "float4_e2m1fn", 4, Kind::Float, 2, 1, 1, NonFinite::None},
}};

/// Throws a ValueError: "<what> is 7, but must be from 0 to 4".
[[noreturn]] void refuse_enumerator(std::string_view what, int value, int count);

/// An enumerator as an index, if it is one of the `count` that there are.
template <class Enum>
constexpr int index_of(Enum value, int count, std::string_view what) {
  const int index = static_cast<int>(value);
  if (index >= count) refuse_enumerator(what, index, count);
  return index;
}

constexpr const DTypeFacts& facts_of(DType type) {
  return kDTypes[index_of(type, kDTypeCount, "dtype")];
}

}  // namespace detail

// Like every function of the library, these throw a ValueError for a value that is no enumerator.

constexpr bool is_float(DType type) { return detail::facts_of(type).kind == detail::Kind::Float; }
constexpr bool is_signed(DType type) { return detail::facts_of(type).kind == detail::Kind::Signed; }
constexpr bool is_unsigned(DType type) {
  return detail::facts_of(type).kind == detail::Kind::Unsigned;
}
constexpr bool is_integer(DType type) { return is_signed(type) || is_unsigned(type); }

/// Bytes an element, rounded up.
constexpr int size_of(DType type) { return (detail::facts_of(type).bits + 7) / 8; }

constexpr std::string_view name(DType type) { return detail::facts_of(type).name; }

constexpr std::string_view name(Rounding rounding) {
  constexpr std::array<std::string_view, kRoundingCount> names{"nearest_even", "toward_zero", "up",
                                                               "down", "stochastic"};
  return names[detail::index_of(rounding, kRoundingCount, "rounding")];
}

/// The inverses of `name`. An unknown name is an error that lists the choices.
DType parse_dtype(std::string_view text);
Rounding parse_rounding(std::string_view text);

}  // namespace lanewise
