// Strings for messages and generated source.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "lanewise/device.h"
#include "lanewise/dtype.h"

namespace lanewise {

inline void append(std::string& to, std::string_view part) { to += part; }
inline void append(std::string& to, DType part) { to += name(part); }
inline void append(std::string& to, Device part) { to += part.str(); }

template <class Number>
requires std::is_arithmetic_v<Number>
void append(std::string& to, Number part) {
  std::array<char, 32> digits{};
  to.append(digits.data(), std::to_chars(digits.begin(), digits.end(), part).ptr);
}

/// A shape, as Python prints it.
inline void append(std::string& to, std::span<const int64_t> shape) {
  to += '(';
  for (size_t i = 0; i < shape.size(); ++i) {
    to += i > 0 ? ", " : "";
    append(to, shape[i]);
  }
  to += shape.size() == 1 ? ",)" : ")";
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  (append(result, parts), ...);
  return result;
}

template <class Parts>
std::string join(const Parts& parts, std::string_view separator = ", ") {
  std::string result;
  std::string_view gap;
  for (const auto& part : parts) {
    result += gap;
    append(result, part);
    gap = separator;
  }
  return result;
}

}  // namespace lanewise
