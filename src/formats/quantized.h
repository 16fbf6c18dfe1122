// How a kernel loads a quantized operand.
#pragma once

#include "lanewise/quantized.h"

namespace lanewise {

/// `dequantize`, but NaN where a tensor holds a bad scale or zero point that no one waited to see.
Value dequantize_or_nan(Value codes, Value scale, Value zero_point);

/// A kernel that takes the tensors of `kernel` first, and asks the same of their shapes.
Kernel make_variant(const Kernel& kernel, Definition definition);

}  // namespace lanewise
