// Sums that set apart elements of unusual size, such as `sum(where(abs(x) > 1e9, x, 0))`. Most
// tiles have no such element, which is quicker to see than their zeros are to add.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace lanewise::cpu {

struct Shortcut {
  /// Which tiles compute a node.
  enum class Tiles : uint8_t { All, Usual, Unusual, None };

  /// A tile is usual if each of its elements of `subject` is zero, or has a magnitude between the
  /// constants `low` and `high`.
  Id subject;
  Id low = kNone;
  Id high = kNone;
  /// By node.
  std::vector<Tiles> tiles{};
  /// Each simpler sum, and the sum to whose lanes it adds in a usual tile.
  std::map<Id, Id> stands_for{};
};

/// If a usual tile can leave out a sum, adds to the graph what it computes for the others.
std::optional<Shortcut> add_shortcut(Graph& graph);

}  // namespace lanewise::cpu
