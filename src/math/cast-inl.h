// Every conversion between element types. Included inside a namespace, once for each value type,
// after <bit>, <cstdint>, <limits>, <type_traits> and math/format.h.

// clang-format off
#include "math/cast_general-inl.h"
#include "math/cast_float32-inl.h"
// clang-format on

template <template <class> class V, class Word>
V<Word> cast_to_bool(V<Word> bits, DType from) {
  if (is_exponent_only(from)) return Word(1);
  if (is_float(from) && float_format(from).has_negative_zero()) {
    bits = bits & Word(float_format(from).magnitude_mask());
  }
  return min(bits, V<Word>(Word(1)));
}

/// Replaces infinity with the largest finite value.
template <template <class> class V, class Word>
V<Word> saturate_infinity(V<Word> bits, FloatFormat format) {
  if (!format.has_infinity()) return bits;
  const V<Word> code = bits & Word(format.magnitude_mask());
  return select(code == Word(format.overflow_code()), bits - Word(1), bits);
}

/// From a float of at least 32 bits, or to the same float.
template <template <class> class V, class Word>
V<Word> cast_from_float(V<Word> bits, CastSpec spec, V<uint32_t> noise) {
  if (spec.from == spec.to) {
    return spec.saturate ? saturate_infinity(bits, float_format(spec.to)) : bits;
  }
  if constexpr (std::is_same_v<Word, uint32_t>) {
    if (spec.to == DType::BFloat16) return float32_to_bfloat16(bits, spec, noise);
    if (is_exponent_only(spec.to)) return float32_to_e8m0(bits, spec, noise);
    if (spec.to == DType::Float4E2M1FN && spec.rounding == Rounding::NearestEven) {
      return float32_to_nearest_e2m1(bits);
    }
    if (is_float(spec.to)) return float32_to_small_float(bits, spec, noise);
    if (is_exact(spec.to, DType::Int32)) return float32_to_integer(bits, spec, noise);
  }
  return ieee_to_any(bits, spec, noise);
}

/// Converts an element's bits, zero-extended in and out. `From` and `To` are uint64_t for the types
/// of 8 bytes and uint32_t for the rest.
///
/// Only stochastic rounding reads `noise`. With f the magnitude's distance from its lower neighbour
/// in units of the spacing, it rounds away from zero if floor(f * 2^32) + noise >= 2^32.
template <class To, template <class> class V, class From>
V<To> cast_bits(V<From> bits, CastSpec spec, V<uint32_t> noise) {
  using Word = std::common_type_t<From, To>;
  if (spec.to == DType::Bool) return resize_word<To>(cast_to_bool(bits, spec.from));
  if (spec.from == DType::Bool) {
    bits = cast_to_bool(bits, spec.from);
    spec.from = DType::UInt8;
  }
  if (!is_float(spec.from) && !is_float(spec.to)) {
    return resize_word<To>(integer_to_integer(resize_word<Word>(bits), spec));
  }

  if (is_float(spec.to) && !float_format(spec.to).has_nan()) spec.saturate = true;

  // Go by way of float32 wherever that adds no second rounding.
  if constexpr (std::is_same_v<From, uint32_t>) {
    const bool native = spec.from == DType::Int32 && spec.to == DType::Float32 &&
                        spec.rounding == Rounding::NearestEven;
    if (native || (size_of(spec.from) < 4 && spec.from != spec.to)) {
      bits = is_float(spec.from) ? widen_to_float32(bits, spec.from)
                                 : bit_cast<uint32_t>(convert<float>(
                                       bit_cast<int32_t>(extend_integer(bits, spec.from))));
      spec.from = DType::Float32;
    }
  }
  const V<Word> word = resize_word<Word>(bits);
  return resize_word<To>(is_float(spec.from) ? cast_from_float(word, spec, noise)
                                             : integer_to_float(word, spec, noise));
}
