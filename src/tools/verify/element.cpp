// Between elements, real values and arrays.
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "core/enums.h"
#include "tools/verify/number.h"

namespace lanewise::verify {
namespace {

Number number_of(Real value) {
  if (std::isnan(value)) return {Number::NaN};
  if (std::isinf(value)) return {Number::Infinite, value < 0};
  int exponent = 0;
  const Real scaled = std::frexp(std::abs(value), &exponent) * 0x1p64L;
  const auto significand = static_cast<uint64_t>(scaled);
  const bool inexact = scaled != significand;  // Only where Real has more than 64 bits.
  return {Number::Finite, std::signbit(value), significand | inexact, exponent - 64};
}

template <class Word>
Bits load_as(const void* array, size_t index) {
  Word word;
  std::memcpy(&word, static_cast<const char*>(array) + index * sizeof word, sizeof word);
  return word;
}

template <class Word>
void store_as(void* array, size_t index, Bits bits) {
  const auto word = static_cast<Word>(bits);
  std::memcpy(static_cast<char*>(array) + index * sizeof word, &word, sizeof word);
}

}  // namespace

Real value_of(Element element) {
  const Number x = decode(format_of(element.type), element.bits);
  if (is_float(element.type)) {
    // Every float type fits in a double.
    return std::bit_cast<double>(
        encode_float(x, format_of(DType::Float64), Rounding::NearestEven, false, 0));
  }
  return x.negative ? -Real(x.significand) : Real(x.significand);
}

Element element_of(Real value, DType type, Rounding rounding) {
  check_enum(rounding, kRoundingCount, "element_of: rounding");
  if (rounding == Rounding::Stochastic) {
    throw std::invalid_argument("element_of: rounding is stochastic, but there is no noise");
  }
  return {type, encode(number_of(value), format_of(type), rounding, is_integer(type), 0)};
}

Bits canonical_bits(Element element) {
  const Format& format = format_of(element.type);
  return format.is_nan(element.bits) ? format.nan() : element.bits;
}

Expected exactly(Element element) { return {element, value_of(element)}; }

Expected nearest(Real exact, DType type) { return {element_of(exact, type), exact}; }

const Limits& limits_of(DType type) {
  static const auto limits = [] {
    std::array<Limits, kDTypeCount> all{};
    for (int i = 0; i < kDTypeCount; ++i) {
      const Format& f = format_of(static_cast<DType>(i));
      const Real largest = value_of({f.type, f.largest});
      const Real lowest = f.is_exponent()     ? value_of({f.type, 0})
                          : is_float(f.type)  ? -largest
                          : is_signed(f.type) ? -largest - 1
                                              : 0;
      all[i] = {lowest, largest, std::ldexp(Real{1}, f.min_exponent)};
    }
    return all;
  }();
  return limits[detail::index_of(type, kDTypeCount, "dtype")];
}

Bits load(const void* array, DType type, size_t index) {
  switch (size_of(type)) {
    case 1: return load_as<uint8_t>(array, index);
    case 2: return load_as<uint16_t>(array, index);
    case 4: return load_as<uint32_t>(array, index);
    default: return load_as<uint64_t>(array, index);
  }
}

void store(void* array, DType type, size_t index, Bits bits) {
  switch (size_of(type)) {
    case 1: return store_as<uint8_t>(array, index, bits);
    case 2: return store_as<uint16_t>(array, index, bits);
    case 4: return store_as<uint32_t>(array, index, bits);
    default: return store_as<uint64_t>(array, index, bits);
  }
}

}  // namespace lanewise::verify
