// Value's sums and maxima.
#include <algorithm>

#include "core/enums.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

Value reduce(Op op, Value x, Over over) {
  check_enum(over, 2, Trace::current().kernel, ": over");
  Graph& graph = current_graph();
  if ((graph[x.node()].depends & kOnReduction) != 0) {
    fail<ValueError>("a reduction cannot be reduced again in the same kernel");
  }
  const Id node = graph.add({op, x.dtype(), {x.node(), kNone, kNone}, over == Over::Tensor});
  return {node, x.dtype(), Value::Strength::Tensor};
}

Value accumulated(Value x) {
  const bool is_wide = x.dtype() == DType::Float64 && x.strength() == Value::Strength::Tensor;
  return cast(x, is_wide ? DType::Float64 : accumulator());
}

// Maxima are taken over unsigned keys that sort as the values do: no order of visits, and no
// device's idea of NaN or -0, can change the result.
Value largest_float(Value x, Over over) {
  const DType real = x.dtype();
  const FloatFormat format = float_format(real);
  const Value bits = bitcast(x, word_type(real));
  const Graph& graph = current_graph();
  if (graph[narrowest(graph, x.node())].op == Op::Abs) {
    return bitcast(reduce(Op::Largest, bits, over), real);
  }

  // Subtracting -inf's key makes it zero, and wraps the negative NaNs to the top.
  const uint64_t sign = format.sign_bit();
  const uint64_t lowest = format.min_normal_code() - 1;
  const Value keys = where(bits >= sign, ~bits, bits ^ sign) - lowest;
  const Value key = reduce(Op::Largest, keys, over) + lowest;
  return bitcast(where(key >= sign, key ^ sign, ~key), real);
}

Value largest_integer(Value x, Over over) {
  const DType word = word_type(x.dtype());
  const Value lowest = cast(integer_range(x.dtype()).lowest, word);
  return cast(reduce(Op::Largest, cast(x, word) - lowest, over) + lowest, x.dtype());
}

Value noted(Value elements, Value result, bool is_maximum, Over over) {
  std::vector<Reduced>& known = Trace::current().reductions;
  if (std::ranges::count(known, result.node(), &Reduced::result) == 0) {
    known.push_back({elements.node(), result.node(), is_maximum, over});
  }
  return result;
}

}  // namespace

Value sum(Value x, Over over) {
  const DType integer = is_unsigned(x.dtype()) ? DType::UInt64 : DType::Int64;
  x = is_float(x.dtype()) ? accumulated(x) : cast(x, integer);
  return noted(x, reduce(Op::Sum, x, over), false, over);
}

Value amax(Value x, Over over) {
  if (!is_float(x.dtype())) return noted(x, largest_integer(x, over), true, over);
  x = accumulated(x);
  return noted(x, largest_float(x, over), true, over);
}

}  // namespace lanewise
