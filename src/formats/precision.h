// The noise with which a step rounds its results.
#pragma once

#include "lanewise/value.h"

namespace lanewise {

/// 32 bits for one element of one of a step's outputs. `offset` may be absent. The element's index
/// comes last, so that it alone is hashed for each element.
inline Value rounding_noise(Value seed, Value step, size_t output, Value offset) {
  Value high = cast(element_index() >> 32, DType::UInt32);
  Value low = cast(element_index(), DType::UInt32);
  if (offset.present()) {
    high = high + cast(offset >> 32, DType::UInt32);
    low = low + cast(offset, DType::UInt32);
  }
  const Value key = mix(mix(mix(0, seed), tensor_index()), cast(step, DType::UInt32));
  return mix(mix(mix(key, cast(output, DType::UInt32)), high), low);
}

}  // namespace lanewise
