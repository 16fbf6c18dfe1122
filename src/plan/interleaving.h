// Finds, among many tensors, the few pairs that could share a byte, without trying every pair.
//
// Tensors whose ranges of addresses are apart cannot meet. Views such as `a[:, i, ::2]` all span
// nearly the same range, but they repeat with a's first stride. Taken modulo that stride, their
// addresses are ranges that are apart again. So a set of tensors is split by addresses, or by
// addresses modulo one of its strides, and each part is split in its turn.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "lanewise/tensor.h"

namespace lanewise {

struct PlacedTensor {
  /// It is not empty. Its `data` is not used.
  View view;
  /// The address of its lowest byte.
  uint64_t begin;
  bool is_written;
};

/// Calls `visit` with the places of each two tensors that could meet, if one of them is written.
/// That one comes first; of two that are written, the earlier one does.
void for_each_close_pair(std::span<const PlacedTensor> tensors,
                         const std::function<void(size_t written, size_t other)>& visit);

}  // namespace lanewise
