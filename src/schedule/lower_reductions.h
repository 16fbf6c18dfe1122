#pragma once

#include "trace/trace.h"

namespace lanewise {

/// Rewrites a trace, so that each reduction is one that a stage can take:
///
///  - from elements to a row or a block, within a workgroup;
///  - from elements in memory order to a tensor or the list, by chunks;
///  - from elements down columns, by bands;
///  - from groups or tensors to anything coarser, with a term in scratch for each.
///
/// Maxima become those of unsigned keys. With `keeps_totals`, no total is dropped as unused.
void lower_reductions(Trace& trace, bool keeps_totals);

}  // namespace lanewise
