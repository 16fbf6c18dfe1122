// The activations on a kernel's values. For floats each is one named node.
#include <algorithm>
#include <array>

#include "ir/machine_type.h"
#include "lanewise/activations.h"
#include "ops/activation.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

/// Promotes the weakest first, so that the order of the operands does not matter.
Promoted result_type(Value x, Value a, Value b) {
  std::array<Promoted, 3> types{x, a, b};
  for (const Value& operand : {x, a, b}) operand.node();
  std::ranges::stable_sort(types, {}, &Promoted::strength);
  return common_type(common_type(types[0], types[1]), types[2]);
}

/// `x` in `type`. An integer that does not fit becomes the nearest that does.
Value nearest(Value x, Promoted type) {
  return type.holding(is_integer(type.dtype) ? cast(x, type.dtype, {}, true).node()
                                             : operand(x, type));
}

Value number(Value x) {
  if (x.dtype() == DType::Bool) refuse_dtype(x, "must be an integer or a float");
  return x;
}

/// Unsigned, so that the lowest integer has one too.
Value magnitude(Value x) {
  return cast(abs(cast(x, compute_type(x.dtype()))), word_type(x.dtype()));
}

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

/// PyTorch's clamp passes the gradient on at a bound, and its relu and hardtanh do not.
Value with_tie(Tie tie, Value y) {
  Node node = current_graph()[y.node()];
  if (node.op != Op::Call) return y;
  node.imm |= static_cast<uint64_t>(tie) << kTieShift;
  return {current_graph().add(node), y.dtype(), y.strength()};
}

}  // namespace

Value clamp(Value x, Value min, Value max) { return with_tie(Tie::X, bounded(x, min, max)); }

Value hardtanh(Value x, Value min_val, Value max_val) {
  // No integer type holds both a negative bound and one past int64.
  const bool alike = min_val.dtype() == max_val.dtype();
  const auto comparable = [&](Value bound) { return alike ? bound : cast(bound, DType::Float64); };
  require(!(comparable(min_val) > comparable(max_val)), min_val, "must not exceed max_val");
  return with_tie(Tie::Bound, bounded(number(x), min_val, max_val));
}

Value threshold(Value x, Value threshold, Value value) {
  const Promoted type = result_type(number(x), threshold, value);
  x = nearest(x, type);
  value = type.holding(operand(value, type));
  const Value limit = nearest(threshold, type);
  if (is_float(type.dtype)) return call(Function::threshold, x, limit, value);
  // A threshold below the type's range has been raised to its lowest value, which is above it.
  const Value raised = is_signed(threshold.dtype())
                           ? cast(threshold, DType::Int64) < cast(limit, DType::Int64, {}, true)
                           : Value(false);
  return where((x <= limit) & !raised, value, x);
}

Value relu(Value x) { return with_tie(Tie::Bound, bounded(number(x), 0, {})); }
Value relu6(Value x) { return with_tie(Tie::Bound, bounded(number(x), 0, 6)); }

Value leaky_relu(Value x, Value negative_slope) {
  negative_slope.node();
  return call(Function::leaky_relu, x, negative_slope);
}

Value hardshrink(Value x, Value lambd) {
  const Promoted type = result_type(number(x), lambd, lambd);
  if (is_float(type.dtype)) return call(Function::hardshrink, x, lambd);
  x = nearest(x, type);
  const Value size = magnitude(x);
  return type.holding(where(size <= nearest(magnitude(lambd), size), 0, x).node());
}

Value hardswish(Value x) { return call(Function::hardswish, x); }
Value hardsigmoid(Value x) { return call(Function::hardsigmoid, x); }
Value silu(Value x) { return call(Function::silu, x); }
Value sigmoid(Value x) { return call(Function::sigmoid, x); }
Value tanh(Value x) { return call(Function::tanh, x); }

bool is_tanh_approximation(std::string_view approximate) {
  if (approximate == "none" || approximate == "tanh") return approximate == "tanh";
  throw ValueError(text("gelu: approximate is '", approximate, "', but must be 'none' or 'tanh'"));
}

Value gelu(Value x, std::string_view approximate) {
  return call(is_tanh_approximation(approximate) ? Function::gelu_tanh : Function::gelu, x);
}

}  // namespace lanewise
