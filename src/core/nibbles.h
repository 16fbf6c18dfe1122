// Elements of four bits, two to a byte. Tensor says how they lie.
//
// Only grouped stages load and store them. Those keep the last axis and give a thread whole pairs
// of it, so no two threads write one byte.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "lanewise/tensor.h"

namespace lanewise {

constexpr bool is_nibble(DType type) { return detail::facts_of(type).bits == 4; }

/// From a tensor's address to the byte that holds an element.
constexpr int64_t byte_offset(int64_t element, DType type) {
  return is_nibble(type) ? element >> 1 : element * size_of(type);
}

/// From a tensor's address to the end of the bytes that hold the elements before `end`.
constexpr int64_t byte_end(int64_t end, DType type) {
  return is_nibble(type) ? (end + 1) >> 1 : end * size_of(type);
}

/// The places that a row takes up.
constexpr int64_t padded_width(int64_t width, DType type) {
  return is_nibble(type) ? width + width % 2 : width;
}

/// Whether a dtype's elements can have these strides. If not, kPackingNeed says why.
bool can_lie(DType type, std::span<const int64_t> shape, std::span<const int64_t> strides);
inline constexpr std::string_view kPackingNeed =
    "float4_e2m1fn is packed along its last axis, which needs stride 1, and no row may start "
    "inside a byte";

/// A tensor of nibbles as one of the bytes that hold them. Any other stays as it is.
class WholeBytes {
 public:
  explicit WholeBytes(const View& view);
  View view() const;

 private:
  View view_;
  Shape shape_;
  Shape strides_;
};

/// Between `count` nibbles that have a byte each, and packed ones. An odd count ends in a zero.
void pack_nibbles(const uint8_t* each, uint8_t* packed, int64_t count);
void unpack_nibbles(const uint8_t* packed, uint8_t* each, int64_t count);

}  // namespace lanewise
