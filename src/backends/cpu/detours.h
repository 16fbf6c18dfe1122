// Casts without a step of their own, rewritten as a few that have one. Their expansion in integer
// arithmetic, which a GPU keeps in its registers, would take forty passes over a tile.
#pragma once

#include "backends/cpu/steps.h"

namespace lanewise::cpu {

Graph with_detours(const Graph& graph, Target target);

}  // namespace lanewise::cpu
