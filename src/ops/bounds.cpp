#include "ops/bounds.h"

#include <algorithm>
#include <array>

namespace lanewise {

Promoted result_type(Value x, Value a, Value b) {
  std::array<Promoted, 3> types{x, a, b};
  for (const Value& operand : {x, a, b}) operand.node();
  std::ranges::stable_sort(types, {}, &Promoted::strength);
  return common_type(common_type(types[0], types[1]), types[2]);
}

Value nearest(Value x, Promoted type) { return type.holding(bound(x, type)); }

Value bounded(Value x, Value min, Value max) {
  if (!min.present() && !max.present()) fail<ValueError>("needs min or max to clamp to");
  const Promoted type = result_type(x, min.present() ? min : max, max.present() ? max : min);
  x = nearest(x, type);
  if (!max.present()) return lanewise::max(x, nearest(min, type));
  if (!min.present()) return lanewise::min(x, nearest(max, type));
  min = nearest(min, type);
  max = nearest(max, type);
  if (is_float(type.dtype)) return call(Function::clamp, x, min, max);
  return lanewise::min(lanewise::max(x, min), max);
}

Value with_tie(Tie tie, Value y) {
  Node node = current_graph()[y.node()];
  if (node.op != Op::Call) return y;
  node.imm |= static_cast<uint64_t>(tie) << kTieShift;
  return {current_graph().add(node), y.dtype(), y.strength()};
}

}  // namespace lanewise
