#pragma once

#include "codegen/dialect.h"

namespace lanewise::hip {

/// One for every processor: the printer's kernels do not depend on the width of a wavefront.
Dialect dialect(const Flaws& flaws);

}  // namespace lanewise::hip
