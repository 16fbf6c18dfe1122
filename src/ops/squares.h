// The 2-norm in one pass, without overflow or underflow, and without float64.
#pragma once

#include <array>

#include "core/shape.h"
#include "lanewise/value.h"

namespace lanewise {

/// Blue's method: the squares of small, middling and large magnitudes add up apart, each class
/// scaled by a power of two into the middle of the range. Sums of several shards can be added.
using SquareSums = std::array<Value, 3>;

SquareSums sum_squares(Value x, Over over);

Value root_of(const SquareSums& sums);

/// Finite elements never overflow a sum, even where their norm does.
inline Value all_finite(const SquareSums& sums) { return isfinite(sums[0] + sums[1] + sums[2]); }

inline Value clip_factor(Value max_norm, Value norm) { return min(max_norm / (norm + 1e-6), 1); }

/// The elements of a 1-d tensor, as a list of scalars.
inline Tensors elements_of(const Tensor& vector) {
  const auto fetch = [](const void* list, size_t index) {
    return element(*static_cast<const Tensor*>(list), index);
  };
  return {&vector, fetch, static_cast<size_t>(vector.size()), true};
}

}  // namespace lanewise
