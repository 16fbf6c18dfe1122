// Runs the templates of src/math on the tracing value.
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "ir/graph.h"
#include "ir/traced.h"
#include "math/format.h"
#include "math/function_list.h"

namespace lanewise {
namespace traced {

#include "math/cast-inl.h"
#include "math/functions-inl.h"
#include "math/piecewise-inl.h"

template <class To, class From>
Id expand_cast(const Node& node, CastSpec spec) {
  const auto noise = node.in[1] == kNone ? 0U : Traced<uint32_t>::of(node.in[1]);
  return cast_bits<To>(Traced<From>::of(node.in[0]), spec, noise).id;
}

template <class T>
Id expand_call(const Node& node) {
  const auto operand = [&](int k) { return Traced<T>::of(node.in[node.in[k] == kNone ? 0 : k]); };
  const Traced<T> a = operand(0);
  const Traced<T> b = operand(1);
  const Traced<T> c = operand(2);
  switch (static_cast<Function>(node.imm)) {
#define LANEWISE_CASE(name, operands)                             \
  case Function::name:                                            \
    if constexpr (requires { LANEWISE_CALL_##operands(name); }) { \
      return LANEWISE_CALL_##operands(name).id;                   \
    }                                                             \
    break;
    LANEWISE_FUNCTIONS(LANEWISE_CASE)
#undef LANEWISE_CASE
  }
  throw std::logic_error("a brief function has no float64 form");
}

}  // namespace traced

Id expand(Graph& graph, const Node& named) {
  using namespace traced;
  const Target target(graph);
  if (named.op == Op::Call) {
    return named.type == DType::Float64 ? expand_call<double>(named) : expand_call<float>(named);
  }
  const CastSpec spec = cast_spec(graph, named);
  const bool wide_source = size_of(spec.from) == 8;
  const auto expansion =
      size_of(spec.to) == 8
          ? (wide_source ? expand_cast<uint64_t, uint64_t> : expand_cast<uint64_t, uint32_t>)
          : (wide_source ? expand_cast<uint32_t, uint64_t> : expand_cast<uint32_t, uint32_t>);
  return graph.add(Op::Bitcast, spec.to, expansion(named, spec));
}

}  // namespace lanewise
