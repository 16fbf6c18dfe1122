#include "plan/by_size.h"

#include <algorithm>

#include "core/nibbles.h"
#include "core/shape.h"
#include "plan/layout.h"

namespace lanewise {
namespace {

/// Of its sizes or strides, those along the axes that are longer than 1.
Dimensions along_long_axes(const View& view, const int64_t* values) {
  Dimensions kept;
  for (int d = 0; d < view.rank; ++d) {
    if (view.shape[d] > 1) kept.push_back(values[d]);
  }
  return kept;
}

}  // namespace

bool fills_its_memory(const View& view) {
  const Dimensions dense = strides_like(Dimensions(shape_of(view)), {&view, 1});
  return count_of(shape_of(view)) == 0 ||
         std::ranges::equal(along_long_axes(view, view.strides).span(),
                            along_long_axes(view, dense.span().data()).span());
}

bool differ_in_order(const View& a, const View& b) {
  const auto agree = [&](const int64_t* View::*member) {
    return std::ranges::equal(along_long_axes(a, a.*member).span(),
                              along_long_axes(b, b.*member).span());
  };
  return count_of(shape_of(a)) != 0 && agree(&View::shape) && !agree(&View::strides);
}

bool lie_alike(const View& a, const View& b) {
  return count_of(shape_of(a)) == count_of(shape_of(b)) && !is_nibble(a.dtype) &&
         fills_its_memory(a) && fills_its_memory(b) && !differ_in_order(a, b);
}

}  // namespace lanewise
