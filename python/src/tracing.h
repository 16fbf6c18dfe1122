// Python's side of a trace.
#pragma once

#include <span>

#include "objects.h"

namespace lanewise {

/// Whether this thread is running the body of a Python kernel.
bool in_python_body();

void refuse_outside_body(std::string_view function);

/// What a lanewise.Kernel runs.
const Kernel& kernel_of(nb::handle object);

/// Whether a call belongs to a kernel's body: it has a Value, or is made there of numbers alone.
bool is_traced(std::span<const nb::handle> arguments);

/// For a call that is traced.
void refuse_out(std::string_view operation, nb::handle out);

}  // namespace lanewise
