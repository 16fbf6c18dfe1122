#include "lanewise/select.h"

#include "ops/select.h"

namespace lanewise {

const Kernel& where_kernel() {
  static const Kernel choose =
      kernel("where", {"condition", "a", "b"},
             [](Value condition, Value a, Value b) { return where(condition, a, b); });
  return choose;
}

Results where(Tensors condition, const Argument& a, const Argument& b, const Options& options) {
  return where_kernel()({condition, a, b}, options);
}

}  // namespace lanewise
