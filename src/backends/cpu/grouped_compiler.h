// From a grouped program to flat routines, which the same steps run.
#pragma once

#include <vector>

#include "backends/cpu/compiler.h"

namespace lanewise::cpu {

/// A tile holds some whole rows, or a piece of one. That is as long as the longest short run.
inline constexpr int64_t kGroupedTile = int64_t{1} << kShortRun;

/// Rows are taken together up to this many elements, which later passes find in L1.
inline constexpr int64_t kGroupedPatch = 4 * kGroupedTile;

/// The nodes of a sweep that have one value for each 2^width elements of a row. So a row's `rsqrt`
/// is a step over the tile's rows, and not over its elements.
struct Phase {
  /// What one of its routine's operands stands for.
  struct Port {
    Id node;
    /// For a store: the end of the sweep that takes it, or kNone if a later phase does.
    Id end = kNone;
    /// Whether a later sweep takes it too.
    bool is_kept = false;
  };

  int width = 0;
  Routine routine;
  std::vector<Port> ports;
};

struct GroupedRoutine {
  /// A sweep's phases run from the coarsest to the elements.
  using Phases = std::vector<Phase>;

  struct Pass {
    /// The phases with one value for a row. They run for many tiles' rows at once.
    Phases rows;
    /// The other phases, by sweep.
    std::vector<Phases> sweeps;
  };

  struct Reduction {
    Fold fold = nullptr;
    Accumulate accumulate = nullptr;
  };

  /// Lowered.
  Program program;
  std::vector<Id> scalars;
  /// Every reduction that is no short run ends a pass.
  std::vector<Pass> passes;
  /// The elements' values that one sweep leaves for another.
  std::vector<Id> kept;
  /// The most elements of a patch for which they are kept.
  int64_t room = kGroupedTile;
  /// By node.
  std::vector<Reduction> reductions;
  /// Whether any group that is reduced or stored is longer than a short run.
  bool has_units = false;
  /// The most buffers that a phase has, and the most stores that a pass has.
  int buffers = 0;
  int outputs = 0;
};

/// The log2 of the elements along a row that share a node's value.
inline int width_of(const Node& node) {
  return node.scope.is_local() ? node.scope.extents.width : 0;
}

GroupedRoutine compile_grouped(const Program& program, Target target);

}  // namespace lanewise::cpu
