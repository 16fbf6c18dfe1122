// Checks that several operations' bodies share.
#pragma once

#include "lanewise/value.h"

namespace lanewise {

constexpr bool is_trainable(DType dtype) { return is_float(dtype) && size_of(dtype) >= 2; }

/// Refuses anything but a tensor of float16, bfloat16, float32 or float64.
inline void expect_trainable(Value x) {
  const bool is_tensor = x.present() && x.strength() != Value::Strength::Number;
  if (!is_tensor || !is_trainable(x.dtype())) {
    refuse_dtype(x, "must be a tensor of float16, bfloat16, float32 or float64");
  }
}

}  // namespace lanewise
