#include "core/nibbles.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace lanewise {
namespace {

/// A loop of a fixed length over copies becomes SIMD. A pair's first nibble is its low byte.
constexpr int64_t kPairs = 16;
using Pairs = std::array<uint16_t, kPairs>;
using Bytes = std::array<uint8_t, kPairs>;

}  // namespace

bool can_lie(DType type, std::span<const int64_t> shape, std::span<const int64_t> strides) {
  if (!is_nibble(type) || std::ranges::count(shape, 0) > 0) return true;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && (d + 1 == shape.size() ? strides[d] != 1 : strides[d] % 2 != 0))
      return false;
  }
  return true;
}

WholeBytes::WholeBytes(const View& view) : view_(view) {
  if (!is_nibble(view.dtype)) return;
  view_.dtype = DType::UInt8;
  for (int d = 0; d < view.rank; ++d) {
    const bool is_last = d + 1 == view.rank;
    shape_.push_back(is_last ? byte_end(view.shape[d], view.dtype) : view.shape[d]);
    strides_.push_back(is_last ? 1 : byte_offset(view.strides[d], view.dtype));
  }
}

View WholeBytes::view() const {
  View bytes = view_;
  if (shape_.empty()) return bytes;
  bytes.shape = shape_.data();
  bytes.strides = strides_.data();
  return bytes;
}

void pack_nibbles(const uint8_t* each, uint8_t* packed, int64_t count) {
  for (; count >= 2 * kPairs; count -= 2 * kPairs, each += 2 * kPairs, packed += kPairs) {
    Pairs pairs;
    Bytes bytes;
    std::memcpy(pairs.data(), each, sizeof pairs);
    for (int i = 0; i < kPairs; ++i) bytes[i] = pairs[i] | pairs[i] >> 4;
    std::memcpy(packed, bytes.data(), sizeof bytes);
  }
  for (int64_t i = 0; i < count / 2; ++i) packed[i] = each[2 * i] | each[2 * i + 1] << 4;
  if (count % 2 != 0) packed[count / 2] = each[count - 1];
}

void unpack_nibbles(const uint8_t* packed, uint8_t* each, int64_t count) {
  for (; count >= 2 * kPairs; count -= 2 * kPairs, each += 2 * kPairs, packed += kPairs) {
    Pairs pairs;
    Bytes bytes;
    std::memcpy(bytes.data(), packed, sizeof bytes);
    for (int i = 0; i < kPairs; ++i) pairs[i] = (bytes[i] | bytes[i] << 4) & 0x0F0F;
    std::memcpy(each, pairs.data(), sizeof pairs);
  }
  for (int64_t i = 0; i < count; ++i) each[i] = packed[i / 2] >> i % 2 * 4 & 15;
}

}  // namespace lanewise
