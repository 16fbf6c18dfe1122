// When tensors of different shapes can be matched in memory order, as `by_size` does.
#pragma once

#include "lanewise/tensor.h"

namespace lanewise {

/// Whether its elements fill the memory from its address on, in any order of the axes.
bool fills_its_memory(const View& view);

/// Whether two have one shape, but for axes of size 1, and yet their elements in other orders.
/// Memory order would then match elements of different indices.
bool differ_in_order(const View& a, const View& b);

/// Whether elements that are matched lie equally far from their tensors' addresses.
bool lie_alike(const View& a, const View& b);

}  // namespace lanewise
