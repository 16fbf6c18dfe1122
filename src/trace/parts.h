// From the parts that a body asks for to nodes that say which elements they take.
#pragma once

#include <span>

#include "trace/trace.h"

namespace lanewise {

/// The width of a recording's tensors and parts. It keeps them from being simplified away while
/// they may still have a say in a result's.
inline constexpr int64_t kNotYetKnown = 0;

/// The elements of `x` in a window.
Id part(Id x, const Window& window);
/// `base`, but with `x` in a window.
Id splice(Id base, Id x, const Window& window);

/// Adds what a recording's Part or Splice means for the signature of the current trace. `copies`
/// has this trace's node for each of the recording's.
Id resolve_part(const Node& node, std::span<const Partition> partitions,
                std::span<const Id> copies);

/// Refuses a node of the current trace whose operands have different widths.
void check_widths(const Node& node);

}  // namespace lanewise
