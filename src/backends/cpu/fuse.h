// Finds the trees of a graph that can run as single steps.
#pragma once

#include <vector>

#include "backends/cpu/steps.h"

namespace lanewise::cpu {

struct Fused {
  /// Another node's step computes this one on its way.
  bool is_inside = false;
  /// Null for a node that runs alone.
  StepFunction run = nullptr;
  /// What the node's step reads. A reduction reads itself last.
  std::vector<Id> inputs;
};

/// An entry for each node.
std::vector<Fused> fuse(const Graph& graph, Target target);

}  // namespace lanewise::cpu
