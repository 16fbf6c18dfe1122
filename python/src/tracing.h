// Python's side of a trace.
#pragma once

#include <span>

#include "objects.h"

namespace lanewise {

/// Whether this thread is running the body of a Python kernel.
bool in_python_body();

/// Whether a call belongs to a kernel's body: it has a Value, or is made there of numbers alone.
bool is_traced(std::span<const nb::handle> arguments);

/// For a call that is traced.
void refuse_out(std::string_view operation, nb::handle out);

}  // namespace lanewise
