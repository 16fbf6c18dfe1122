// Checks that several operations' bodies share.
#pragma once

#include "lanewise/value.h"

namespace lanewise {

/// Refuses anything but a tensor of float16, bfloat16, float32 or float64.
inline void expect_trainable(Value x) {
  const bool is_tensor = x.present() && x.strength() != Value::Strength::Number;
  if (!is_tensor || !is_float(x.dtype()) || size_of(x.dtype()) < 2) {
    refuse_dtype(x, "must be a tensor of float16, bfloat16, float32 or float64");
  }
}

inline void require_not_negative(Value x) {
  require((x >= 0) & isfinite(x), x, "must be finite and not negative");
}

inline void require_decay_rate(Value x) { require((x >= 0) & (x < 1), x, "must be in [0, 1)"); }

}  // namespace lanewise
