// Between the machine dtypes and C++ types.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "lanewise/dtype.h"

namespace lanewise {

template <class T>
inline constexpr DType dtype_of = std::is_floating_point_v<T>
                                      ? (sizeof(T) == 4 ? DType::Float32 : DType::Float64)
                                  : std::is_signed_v<T>
                                      ? (sizeof(T) == 4 ? DType::Int32 : DType::Int64)
                                      : (sizeof(T) == 4 ? DType::UInt32 : DType::UInt64);

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
constexpr uint64_t to_bits(T value) {
  return std::bit_cast<WordOf<T>>(value);
}

template <class T>
constexpr T from_bits(uint64_t bits) {
  return std::bit_cast<T>(static_cast<WordOf<T>>(bits));
}

/// The unsigned machine type that holds a dtype's bits.
constexpr DType word_type(DType type) { return size_of(type) == 8 ? DType::UInt64 : DType::UInt32; }

/// The type in which a dtype's values are computed.
constexpr DType compute_type(DType type) {
  if (type == DType::Bool || size_of(type) >= 4) return type;
  return is_float(type) ? DType::Float32 : DType::Int32;
}

/// Calls `visitor` with a zero of the C++ type. Bool and the narrow dtypes count as uint32.
template <class Visitor>
decltype(auto) with_machine_type(DType type, Visitor visitor) {
  switch (type) {
    case DType::Float32: return visitor(float{});
    case DType::Float64: return visitor(double{});
    case DType::Int32: return visitor(int32_t{});
    case DType::Int64: return visitor(int64_t{});
    case DType::UInt64: return visitor(uint64_t{});
    default: return visitor(uint32_t{});
  }
}

}  // namespace lanewise
