// The noise with which a step rounds its results.
#pragma once

#include "lanewise/value.h"
#include "trace/trace.h"

namespace lanewise {

inline Value noise_key(Value seed, Value step) {
  return mix(mix(mix(0, seed), tensor_index()), cast(step, DType::UInt32));
}

/// 32 bits for one element of one of a step's outputs. `offset` may be absent. The element's index
/// comes last, so that it alone is hashed for each element.
inline Value rounding_noise(Value seed, Value step, size_t output, Value offset) {
  Value high = cast(element_index() >> 32, DType::UInt32);
  Value low = cast(element_index(), DType::UInt32);
  if (offset.present()) {
    high = high + cast(offset >> 32, DType::UInt32);
    low = low + cast(offset, DType::UInt32);
  }
  return mix(mix(mix(noise_key(seed, step), cast(output, DType::UInt32)), high), low);
}

/// The same for a coded parameter, whose step has no time for more than one hash of an element. An
/// odd factor keeps the noise uniform, and gives each output other leading bits.
inline Value coded_noise(Value seed, Value step, size_t output, Value offset) {
  Value index = value_of(current_graph().leaf(Op::Index, DType::UInt64, kLinear));
  index = cast(index, DType::UInt32);
  if (offset.present()) index = index + cast(offset, DType::UInt32);
  uint32_t factor = 1;
  for (size_t k = 0; k < output; ++k) factor *= 0x9E3779B1U;
  const Value hash = mix(noise_key(seed, step), index);
  return output == 0 ? hash : hash * factor;
}

}  // namespace lanewise
