// Conversions between element types, and views of an element's bits.
#pragma once

#include <optional>
#include <utility>

#include "lanewise/kernel.h"

namespace lanewise {

/// One rounding: toward zero by default for an integer result, and nearest-even otherwise. With
/// `saturate`, what is too large becomes the largest finite value instead of wrapping or
/// overflowing. Only stochastic rounding reads the integer `seed`.
Results cast(Tensors x, DType dtype, std::optional<Rounding> rounding = {}, bool saturate = false,
             const Argument& seed = 0, const Options& options = {});

/// A copy of the bits, as another type of the same size.
Results bitcast(Tensors x, DType dtype, const Options& options = {});

/// The float64 with these halves, each int32 or uint32.
Value join_words(Value high, Value low);
Results join_words(const Argument& high, const Argument& low, const Options& options = {});

/// The high and the low half of a float64, as uint32. The two take the place of `options.out`.
std::pair<Value, Value> split_words(Value x);
Results split_words(Tensors x, Tensors high = {}, Tensors low = {}, const Options& options = {});

}  // namespace lanewise
