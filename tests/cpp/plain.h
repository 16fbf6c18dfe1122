// The simplest value type that src/math accepts: one number.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

namespace lanewise::testing {

/// A comparison's result. It selects only among values of its own width, as a SIMD mask does.
template <int Bytes>
struct PlainMask {
  bool on;
  friend PlainMask operator&(PlainMask a, PlainMask b) { return {a.on && b.on}; }
  friend PlainMask operator|(PlainMask a, PlainMask b) { return {a.on || b.on}; }
  friend PlainMask operator^(PlainMask a, PlainMask b) { return {a.on != b.on}; }
  friend PlainMask operator!(PlainMask a) { return {!a.on}; }
};

template <class T>
struct Plain {
  using Mask = PlainMask<sizeof(T)>;
  T raw;

  Plain(T value) : raw(value) {}

  friend Plain operator+(Plain a, Plain b) { return a.raw + b.raw; }
  friend Plain operator-(Plain a, Plain b) { return a.raw - b.raw; }
  friend Plain operator*(Plain a, Plain b) { return a.raw * b.raw; }
  friend Plain operator-(Plain a) { return -a.raw; }
  friend Mask operator==(Plain a, Plain b) { return {a.raw == b.raw}; }
  friend Mask operator!=(Plain a, Plain b) { return {a.raw != b.raw}; }
  friend Mask operator<(Plain a, Plain b) { return {a.raw < b.raw}; }
  friend Mask operator<=(Plain a, Plain b) { return {a.raw <= b.raw}; }
  friend Mask operator>(Plain a, Plain b) { return {a.raw > b.raw}; }
  friend Mask operator>=(Plain a, Plain b) { return {a.raw >= b.raw}; }
  friend Plain select(Mask mask, Plain a, Plain b) { return mask.on ? a.raw : b.raw; }

  // Floats only.
  friend Plain operator/(Plain a, Plain b) { return a.raw / b.raw; }
  friend Plain fma(Plain a, Plain b, Plain c) { return std::fma(a.raw, b.raw, c.raw); }
  friend Plain sqrt(Plain a) { return std::sqrt(a.raw); }
  friend Plain abs(Plain a) { return std::fabs(a.raw); }

  // Integers only. A shift count is below the width.
  friend Plain operator&(Plain a, Plain b) { return a.raw & b.raw; }
  friend Plain operator|(Plain a, Plain b) { return a.raw | b.raw; }
  friend Plain operator^(Plain a, Plain b) { return a.raw ^ b.raw; }
  friend Plain operator~(Plain a) { return ~a.raw; }
  friend Plain operator<<(Plain a, Plain b) { return a.raw << b.raw; }
  friend Plain operator>>(Plain a, Plain b) { return a.raw >> b.raw; }
  friend Plain min(Plain a, Plain b) { return std::min(a.raw, b.raw); }
  friend Plain max(Plain a, Plain b) { return std::max(a.raw, b.raw); }
};

template <auto Slow, class T>
Plain<T> seldom(typename Plain<T>::Mask condition, Plain<T> x, Plain<T> usual) {
  return condition.on ? Slow(x) : usual;
}

template <class To, class From>
Plain<To> bit_cast(Plain<From> x) {
  return std::bit_cast<To>(x.raw);
}

/// Integers wrap or extend; int32 to float rounds to nearest; float to integer truncates, in range.
template <class To, class From>
Plain<To> convert(Plain<From> x) {
  return static_cast<To>(x.raw);
}

}  // namespace lanewise::testing
