#include "lanewise/dtype.h"

#include <vector>

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {
namespace {

template <class Enum, class Error>
Enum parse(std::string_view what, std::string_view given, int count) {
  std::vector<std::string_view> choices;
  for (int i = 0; i < count; ++i) {
    choices.push_back(name(static_cast<Enum>(i)));
    if (choices.back() == given) return static_cast<Enum>(i);
  }
  throw Error(text(what, " is '", given, "', but must be one of ", join(choices)));
}

/// Each dtype has its own row, so none falls back on a row of zeros, and a float's fields fill it.
constexpr bool is_table_sound() {
  for (int index = 0; const detail::DTypeFacts& row : detail::kDTypes) {
    const int sign_bits = row.mantissa_bits > 0 ? 1 : 0;
    const bool is_filled = sign_bits + row.exponent_bits + row.mantissa_bits == row.bits;
    if (row.type != static_cast<DType>(index++) || is_filled != is_float(row.type)) return false;
  }
  return true;
}
static_assert(is_table_sound());

}  // namespace

void detail::refuse_enumerator(std::string_view what, int value, int count) {
  throw ValueError(text(what, " is ", value, ", but must be from 0 to ", count - 1));
}

DType parse_dtype(std::string_view text) {
  return parse<DType, TypeError>("dtype", text, kDTypeCount);
}

Rounding parse_rounding(std::string_view text) {
  return parse<Rounding, ValueError>("rounding", text, kRoundingCount);
}

}  // namespace lanewise
