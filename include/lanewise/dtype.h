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
};
inline constexpr int kDTypeCount = 17;

enum class Rounding : uint8_t { NearestEven, TowardZero, Up, Down, Stochastic };
inline constexpr int kRoundingCount = 5;

constexpr bool is_float(DType type) { return type >= DType::Float16; }
constexpr bool is_signed(DType type) { return type >= DType::Int8 && type <= DType::Int64; }
constexpr bool is_unsigned(DType type) { return type >= DType::UInt8 && type <= DType::UInt64; }
constexpr bool is_integer(DType type) { return is_signed(type) || is_unsigned(type); }

/// Bytes an element.
constexpr int size_of(DType type) {
  constexpr std::array<int, kDTypeCount> sizes{1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1, 1, 1};
  return sizes[static_cast<int>(type)];
}

constexpr std::string_view name(DType type) {
  constexpr std::array<std::string_view, kDTypeCount> names{
      "bool",    "int8",          "int16",       "int32",           "int64",          "uint8",
      "uint16",  "uint32",        "uint64",      "float16",         "bfloat16",       "float32",
      "float64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"};
  return names[static_cast<int>(type)];
}

constexpr std::string_view name(Rounding rounding) {
  constexpr std::array<std::string_view, kRoundingCount> names{"nearest_even", "toward_zero", "up",
                                                               "down", "stochastic"};
  return names[static_cast<int>(rounding)];
}

/// The inverses of `name`. An unknown name is an error that lists the choices.
DType parse_dtype(std::string_view text);
Rounding parse_rounding(std::string_view text);

}  // namespace lanewise
