// Value's casts, and the noise for stochastic rounding.
#include <algorithm>
#include <cstdint>

#include "core/enums.h"
#include "core/nibbles.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "ir/traced.h"
#include "trace/trace.h"

namespace lanewise {
namespace traced {
#include "math/noise-inl.h"
}  // namespace traced
namespace {

using Strength = Value::Strength;

// A number that has been given a dtype no longer adapts to others of its kind.
Value typed(Id node, DType dtype, Value source) {
  return {convert(current_graph(), node, compute_type(dtype)), dtype,
          std::max(source.strength(), Strength::Scalar)};
}

Value leaf(Op op, Strength strength) {
  return {current_graph().leaf(op, DType::UInt32), DType::UInt32, strength};
}

/// The index's low word comes last, so that it alone is hashed for each element.
Value noise_at(Value seed, Value item, Value index) {
  if (!is_integer(seed.dtype())) refuse_dtype(seed, "must be an integer");
  const Value key = mix(mix(0, cast(seed, DType::UInt64)), cast(item, DType::UInt32));
  return mix(mix(key, cast(index >> 32, DType::UInt32)), cast(index, DType::UInt32));
}

}  // namespace

Value cast(Value x, DType dtype, std::optional<Rounding> rounding, bool saturate, Value noise) {
  check_enum(dtype, kDTypeCount, Trace::current().kernel, ": cast's dtype");
  if (rounding) check_enum(*rounding, kRoundingCount, Trace::current().kernel, ": cast's rounding");
  const Rounding mode =
      rounding.value_or(is_float(dtype) ? Rounding::NearestEven : Rounding::TowardZero);
  Id noise_node = kNone;
  if (mode == Rounding::Stochastic) {
    noise = noise.present() ? noise : random_bits(0);
    if (!is_integer(noise.dtype())) refuse_dtype(noise, "noise must be 32 random bits");
    noise_node = cast(noise, DType::UInt32).node();
  }
  const Id source = mode == Rounding::NearestEven ? before_rounding(x, dtype) : x.node();
  return typed(convert(current_graph(), source, dtype, mode, saturate, noise_node), dtype, x);
}

Value bitcast(Value x, DType dtype) {
  check_enum(dtype, kDTypeCount, Trace::current().kernel, ": bitcast's dtype");
  if (is_nibble(x.dtype()) != is_nibble(dtype)) {
    refuse_dtype(x, text("a bitcast to ", dtype, " needs a type of ", detail::facts_of(dtype).bits,
                         " bits"));
  }
  if (size_of(x.dtype()) != size_of(dtype)) {
    refuse_dtype(x, text("a bitcast to ", dtype, " needs a type of ", size_of(dtype), " bytes"));
  }
  Graph& graph = current_graph();
  const Id stored = to_memory(graph, before_rounding(x, x.dtype()), x.dtype());
  return typed(graph.add(Op::Bitcast, memory_type(dtype), stored), dtype, x);
}

Value element_index() {
  const Value high = cast(leaf(Op::IndexHigh, Strength::Tensor), DType::UInt64) << 32;
  return high | leaf(Op::IndexLow, Strength::Tensor);
}

Value tensor_index() { return leaf(Op::Position, Strength::Scalar); }

Value mix(Value state, Value integer) {
  using Word = traced::Traced<uint32_t>;
  if (is_float(integer.dtype())) refuse_dtype(integer, "must be an integer");
  const Id hash = cast(state, DType::UInt32).node();
  const Value low = cast(integer, DType::UInt32);
  const traced::Target target(current_graph());
  const Value mixed(traced::mix(Word::of(hash), Word::of(low.node())).id, DType::UInt32,
                    std::max(state.strength(), low.strength()));
  return size_of(integer.dtype()) < 8 ? mixed : mix(mixed, cast(integer >> 32, DType::UInt32));
}

Value random_bits(Value seed) { return noise_at(seed, tensor_index(), element_index()); }

Value uniform(Value seed) {
  const Value index = value_of(current_graph().leaf(Op::Index, DType::UInt64, kLinear));
  const Value noise = noise_at(seed, 0U, index);
  // Like a 0-d tensor it takes the dtype of what it meets, so a dropout keeps its input's.
  return {(cast(noise >> 8, DType::Float32) * 0x1p-24).node(), DType::Float32, Strength::Scalar};
}

}  // namespace lanewise
