// A primitive as a C expression.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace lanewise {

/// A narrow type's bits are held in a u32.
std::string_view type_name(DType type);

/// A node's variable, or a constant as its bits.
std::string value_name(const Graph& graph, Id id);

std::string expression(const Graph& graph, const Node& primitive);

/// `value`, of type `from`, read as another type of its width.
std::string reinterpret(std::string_view value, DType from, DType to);

}  // namespace lanewise
