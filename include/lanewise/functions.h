// The element-wise functions on tensors and lists. value.h has them for kernels, and says what they
// give. lanewise.h leaves this header out, since after it `auto f = lanewise::sqrt` is ambiguous.
#pragma once

#include <string_view>

#include "lanewise/kernel.h"

namespace lanewise {

Results sign(Tensors x, const Options& options = {});
Results sqrt(Tensors x, const Options& options = {});
Results rsqrt(Tensors x, const Options& options = {});
Results exp(Tensors x, const Options& options = {});
Results exp2(Tensors x, const Options& options = {});
Results expm1(Tensors x, const Options& options = {});
Results log(Tensors x, const Options& options = {});
Results log2(Tensors x, const Options& options = {});
Results log1p(Tensors x, const Options& options = {});
Results sin(Tensors x, const Options& options = {});
Results cos(Tensors x, const Options& options = {});
Results erf(Tensors x, const Options& options = {});
Results isnan(Tensors x, const Options& options = {});
Results isinf(Tensors x, const Options& options = {});
Results isfinite(Tensors x, const Options& options = {});
Results round(Tensors x, const Options& options = {});
Results floor(Tensors x, const Options& options = {});
Results ceil(Tensors x, const Options& options = {});
Results trunc(Tensors x, const Options& options = {});

Results nan_to_num(Tensors x, const Argument& nan = 0.0, const Argument& posinf = {},
                   const Argument& neginf = {}, const Options& options = {});

namespace detail {
const Kernel& built_in_kernel(std::string_view name);
}  // namespace detail

// The operands of these broadcast, and any may be a number. They are templates so that a call on
// numbers alone, such as `pow(2, 0.5)` in a kernel, prefers the form of value.h.

template <int = 0>
Results min(const Argument& a, const Argument& b, const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("min");
  return run({a, b}, options);
}

template <int = 0>
Results max(const Argument& a, const Argument& b, const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("max");
  return run({a, b}, options);
}

template <int = 0>
Results copysign(const Argument& x, const Argument& other, const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("copysign");
  return run({x, other}, options);
}

template <int = 0>
Results pow(const Argument& x, const Argument& exponent, const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("pow");
  return run({x, exponent}, options);
}

template <int = 0>
Results fma(const Argument& a, const Argument& b, const Argument& c, const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("fma");
  return run({a, b, c}, options);
}

template <int = 0>
Results lerp(const Argument& start, const Argument& end, const Argument& weight,
             const Options& options = {}) {
  static const Kernel& run = detail::built_in_kernel("lerp");
  return run({start, end, weight}, options);
}

}  // namespace lanewise
