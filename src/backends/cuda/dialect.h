#pragma once

#include "codegen/dialect.h"

namespace lanewise::cuda {

/// The kernel's one argument: the table's words if they are inline; else its address and its rows.
inline constexpr int kMaxInlineWords = 256;

/// For an architecture such as 90.
Dialect dialect(int architecture);

}  // namespace lanewise::cuda
