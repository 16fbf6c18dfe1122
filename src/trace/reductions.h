// From the reductions that a body asks for to nodes that say which elements they take.
#pragma once

#include "trace/trace.h"

namespace lanewise {

/// Adds a Sum or a Largest that takes `x` once for each part of `from`, and gives a value for each
/// part of `to`.
Id reduce(Op op, Id x, Domain from, Scope to);

/// The number of elements in a row, as an int64.
Id row_length(Graph& graph, Domain elements);

/// Adds what a request means for the signature of the current trace.
Id resolve(const Request& request, Id x);

/// For an optimizer's state: says that a tensor parameter has one element for each row (axis -1) or
/// for each column (axis -2). With one for columns, the kernel's elements may use a column's value.
/// Such a kernel has no gradient.
void per_line(Value parameter, int axis);

/// An axis as the engine counts it, from the last. Refuses one that the item lacks.
int resolve_axis(int64_t axis);

}  // namespace lanewise
