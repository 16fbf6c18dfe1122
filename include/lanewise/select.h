// Choosing between two tensors. value.h has `where` for kernels.
#pragma once

#include "lanewise/kernel.h"

namespace lanewise {

/// `a` where the bool `condition` holds, and `b` elsewhere. All three broadcast, and `a` and `b`
/// may be numbers.
Results where(Tensors condition, const Argument& a, const Argument& b, const Options& options = {});

}  // namespace lanewise
