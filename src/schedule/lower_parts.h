// Takes split and concat out of a trace, by moving them to its loads and its stores.
//
// A part of a sum is the sum of the parts, and so on down to the arguments, which are then loaded
// through windows. A result that is joined from parts is stored through a window for each. So
//
//     a, b = split(x * w, 2);  return concat([-b, a])
//
// becomes two stores, in a stage that is half as wide as x:
//
//     out[:h] = -(x[h:] * w[h:])        out[h:] = x[:h] * w[:h]
#pragma once

#include <vector>

#include "schedule/stage_builder.h"

namespace lanewise {

/// `sinks` has one for each of the trace's effects, before and after. Each comes with all of its
/// slot as a window, and leaves as one or several, each with a window in which no part ends.
void lower_parts(Trace& trace, std::vector<Sink>& sinks);

}  // namespace lanewise
