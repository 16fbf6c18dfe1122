#pragma once

#include "codegen/dialect.h"

namespace lanewise::sycl {

/// The kernel's one argument: the table's words if they are inline; else its address and its items.
/// OpenCL promises 1024 bytes of arguments.
inline constexpr int kMaxInlineWords = 128;

/// OpenCL C 1.2.
Source source_for(const Program& program, const Flaws& flaws = {}, bool is_for_cpu = false);

/// Whether OpenCL C has a function for a cast, whatever its answers.
bool has_conversion(const CastSpec& spec);

}  // namespace lanewise::sycl
