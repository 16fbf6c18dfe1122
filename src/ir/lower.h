// From named nodes to what a back end can run.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace lanewise {

/// Whether a back end runs a named node itself. It may only if the verifier shows the same bits.
using Claims = std::function<bool(const Graph& graph, const Node& named)>;

/// Whether a cast is what C++ means by static_cast between machine types.
bool is_plain(const CastSpec& spec);

/// Expands every named node that is not claimed. A claimed cast that is plain becomes a Convert.
Graph lower(const Graph& graph, const Claims& claims);

/// Where a long computation depends on one 8-bit element alone, looks its result up instead.
Graph tabulate(const Graph& graph);

}  // namespace lanewise
