// A caller's enumerator may come from a model's file, so it is checked before it is used.
#pragma once

#include "core/text.h"

namespace lanewise {

/// Refuses a value that is not one of the first `count`. The parts of `who` open the message, as in
/// "cast: rounding is 7, but must be from 0 to 4".
template <class Enum, class... Parts>
void check_enum(Enum value, int count, const Parts&... who) {
  const int index = static_cast<int>(value);
  if (index >= count) detail::refuse_enumerator(text(who...), index, count);
}

}  // namespace lanewise
