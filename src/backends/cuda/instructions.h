// The nodes that NVIDIA's own instructions compute faster than lowering would, with the same bits.
#pragma once

#include "codegen/dialect.h"

namespace lanewise::cuda {

/// See Dialect::native and Dialect::word_of.
Helper native(const Graph& graph, const Node& node, int architecture);
Helper word_of(const Graph& graph, const Node& node, int bits, int architecture);

/// As Runtime::converts.
bool converts(const CastSpec& spec, bool uncorrected, int architecture);

}  // namespace lanewise::cuda
