// The order in which a grouped program visits its elements.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.h"

namespace lanewise {

/// One visit of the elements at hand. It ends in reductions that do not need each other or, as the
/// last of a program, in its effects.
struct Sweep {
  std::vector<Id> ends;
  /// What it computes on the way. That stops at the reductions of earlier sweeps, and at `takes`.
  std::vector<bool> needs;
  /// The elements' values that it leaves for later sweeps, and those that it is left.
  std::vector<Id> keeps{};
  std::vector<Id> takes{};
};

/// The sweeps that are made between loading a piece of a unit and loading the next.
using Pass = std::vector<Sweep>;

/// RMSNorm has two sweeps: the sum of squares, and the store. They are one pass if a thread can
/// keep its elements, and two if the row is too long for that. `spans_pieces` says whether a
/// reduction is known only when the whole unit has gone by; those end a pass.
///
/// A column's sum is an effect here: the last sweep adds to it, and ends in the Store of it.
///
/// A sweep that ends in short runs keeps the floats that it has computed, as far as `may_keep`
/// allows. Any other leaves them to be computed again, since a long row would not have the room.
/// With `has_room_for_units` every sweep keeps them, for later passes too.
std::vector<Pass> passes_of(const Graph& graph, const std::function<bool(Id)>& spans_pieces,
                            const std::function<bool(Id)>& may_keep = {},
                            bool has_room_for_units = false);

}  // namespace lanewise
