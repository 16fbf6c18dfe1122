// Changes of type among nodes.
#pragma once

#include "ir/graph.h"

namespace lanewise {

/// A cast in its simplest form, so that equal casts are one node and back ends see few cases.
Id convert(Graph& graph, Id x, DType to, Rounding rounding = Rounding::NearestEven,
           bool saturate = false, Id noise = kNone);

/// The node that `x` is an exact widening of, or else `x`.
Id narrowest(const Graph& graph, Id x);

/// In memory a bool is a byte.
constexpr DType memory_type(DType type) { return type == DType::Bool ? DType::UInt8 : type; }

/// From a node of a memory type to a node of `dtype`'s compute type, and back with one rounding.
Id from_memory(Graph& graph, Id stored, DType dtype);
Id to_memory(Graph& graph, Id x, DType dtype);

/// Between a node of any type and its bits in a uint32 or uint64.
Id to_word(Graph& graph, Id x);
Id from_word(Graph& graph, Id word, DType type);

}  // namespace lanewise
