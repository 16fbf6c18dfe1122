#pragma once

#include "lanewise/kernel.h"

namespace lanewise {

/// For bindings, which also trace its body.
const Kernel& where_kernel();

}  // namespace lanewise
