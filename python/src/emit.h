// While lanewise._core.sources_of runs a function, its calls give their source and launch nothing.
#pragma once

#include "lanewise/plan.h"

namespace lanewise {

bool is_emitting();
void collect_sources(const Plan& plan);

}  // namespace lanewise
