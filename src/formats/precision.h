// How a step keeps 16-bit values accurate: master weights, and stochastic rounding.
#pragma once

#include "trace/trace.h"

namespace lanewise {

/// A parameter and what completes it to float32, if anything does.
class MasterWeight {
 public:
  MasterWeight(Value param, Value master, Value remainder, bool is_wanted)
      : param_(param), is_whole_(param.dtype() == DType::Float16) {
    if (!is_wanted || size_of(param.dtype()) != 2) return;
    rest_ = is_whole_ ? master : remainder;
    const DType dtype = is_whole_ ? DType::Float32 : DType::Int16;
    if (!rest_.present() || rest_.dtype() != dtype) refuse_dtype(rest_, text("must be ", dtype));
  }

  bool present() const { return rest_.present(); }

  /// Where the user has changed the parameter, the parameter wins.
  Value read() const {
    if (!present()) return param_;
    const Value wide = cast(param_, DType::Float32);
    if (is_whole_) return where(cast(rest_, DType::Float16) == wide, rest_, wide);
    // A stale remainder moves a number by under half a unit, but can turn 0 or infinity into NaN.
    const Value joined = bitcast(bitcast(wide, DType::Int32) + rest_, DType::Float32);
    return where(isnan(joined), wide, joined);
  }

  void write(Value updated) const {
    updated = cast(updated, DType::Float32);
    if (is_whole_) {
      assign(param_, updated);
      assign(rest_, updated);
      return;
    }
    // Ties go away from zero, so that the low half, read as signed, is the remainder. Some NaNs
    // would carry into the sign.
    const Value bits = where(isnan(updated), 0x7FC00000, bitcast(updated, DType::UInt32));
    assign(param_, bitcast(cast((bits + 0x8000) >> 16, DType::UInt16), DType::BFloat16));
    assign(rest_, cast(bits, DType::Int16));
  }

 private:
  Value param_;
  Value rest_;
  bool is_whole_;
};

/// 32 bits for one element of one of a step's outputs. `offset` may be absent. The element's index
/// comes last, so that it alone is hashed for each element.
inline Value rounding_noise(Value seed, Value step, size_t output, Value offset) {
  const auto half = [](Op op) {
    return Value(current_graph().leaf(op, DType::UInt32), DType::UInt32, Value::Strength::Tensor);
  };
  Value high = half(Op::IndexHigh);
  Value low = half(Op::IndexLow);
  if (offset.present()) {
    high = high + cast(offset >> 32, DType::UInt32);
    low = low + cast(offset, DType::UInt32);
  }
  const Value key = mix(mix(mix(0, seed), tensor_index()), cast(step, DType::UInt32));
  return mix(mix(mix(key, cast(output, DType::UInt32)), high), low);
}

}  // namespace lanewise
