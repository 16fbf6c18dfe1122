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

}  // namespace

DType parse_dtype(std::string_view text) {
  return parse<DType, TypeError>("dtype", text, kDTypeCount);
}

Rounding parse_rounding(std::string_view text) {
  return parse<Rounding, ValueError>("rounding", text, kRoundingCount);
}

}  // namespace lanewise
