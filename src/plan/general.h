// The kernel that is compiled ahead for the shapes still to come.
//
// A walk is tuned to its items' sizes, and small ones differ most: an axis of 1 drops out, and each
// width of a row has its own share of threads. A general walk gathers every operand, and loops over
// a row. It gives the same bits, and a small call is better off with it than with a compilation.
#pragma once

#include <optional>
#include <span>

#include "plan/layout.h"
#include "schedule/schedule.h"

namespace lanewise {

/// None for a stage with squares or long blocks, whose units are cut to the items' size.
std::optional<Walk> general_walk(const Stage& stage);

/// Whether a stage's general walk can take these items, of a call of so many elements, and in
/// little time.
bool suits_general_walk(const Stage& stage, std::span<const Layout> items, int64_t elements);

}  // namespace lanewise
