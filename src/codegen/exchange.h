// Prints how the threads that share a group combine their parts of its reduction.
#pragma once

#include <span>

#include "codegen/statements.h"

namespace lanewise {

/// One reduction's array `parts7`, as every thread holds it.
struct Parts {
  Id reduction;
  /// The length of the array.
  int count;
  /// How many neighbouring threads have a part of the same group. It is a power of two.
  int threads;
};

/// Once, before any exchange.
void begin_exchanges(const Dialect& dialect, Writer& out);

/// Afterwards each of those threads has, in each place of each array, the balanced tree over what
/// all of them had there. Shuffles take the lower levels where the dialect has them, and shared
/// memory takes the rest; the tree is the same either way. No array of the program is longer than
/// `most_parts`.
void exchange(std::span<const Parts> all, int most_parts, const Graph& graph,
              const Dialect& dialect, Statements& code, Writer& out);

}  // namespace lanewise
