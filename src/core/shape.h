// Arithmetic on shapes and strides that refuses to overflow.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "lanewise/tensor.h"

namespace lanewise {

inline std::span<const int64_t> shape_of(const View& view) {
  return {view.shape, static_cast<size_t>(view.rank)};
}

inline std::span<const int64_t> strides_of(const View& view) {
  return {view.strides, static_cast<size_t>(view.rank)};
}

/// One element of a dense vector, as a 0-d tensor.
inline View element(const Tensor& vector, size_t index) {
  View view = vector.view();
  view.data = static_cast<std::byte*>(view.data) + index * size_of(view.dtype);
  view.rank = 0;
  return view;
}

/// How many pieces of a size it takes to cover `count`.
constexpr int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

/// No count of elements or bytes passes this, so sums of a few never overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 56;

/// Nothing if a size is negative or the product is too large.
inline std::optional<int64_t> count_of(std::span<const int64_t> shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || (size > 0 && __builtin_mul_overflow(count, size, &count))) return {};
  }
  if (count > kMaxExtent) return {};
  return empty ? 0 : count;
}

/// The elements [first, end) that a tensor spans, counted from its address.
struct Extent {
  int64_t first = 0;
  int64_t end = 0;
};

inline std::optional<Extent> extent_of(std::span<const int64_t> shape,
                                       std::span<const int64_t> strides) {
  const auto count = count_of(shape);
  if (!count) return {};
  if (*count == 0) return Extent{};
  Extent extent{0, 1};
  for (size_t d = 0; d < shape.size(); ++d) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(shape[d] - 1, strides[d], &reach)) return {};
    if (reach > kMaxExtent || reach < -kMaxExtent) return {};
    (reach < 0 ? extent.first : extent.end) += reach;
    if (extent.end - extent.first > kMaxExtent) return {};
  }
  return extent;
}

}  // namespace lanewise
