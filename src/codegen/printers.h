// The two ways to print a program, between which `print` chooses. Both take a lowered one.
#pragma once

#include "codegen/dialect.h"

namespace lanewise {

Source print_flat(const Program& program, const Dialect& dialect);
Source print_grouped(const Program& program, const Dialect& dialect);

}  // namespace lanewise
