// How a layer takes its floats, and gives its result.
#pragma once

#include "ir/machine_type.h"
#include "lanewise/value.h"

namespace lanewise::ops {

/// A float, in the precision that it is computed in. No narrower operand can then set the dtype.
inline Value real(Value x) {
  if (!x.present() || !is_float(x.dtype())) refuse_dtype(x, "must be a float");
  return cast(x, compute_type(x.dtype()));
}

/// `y` with the dtype of `x`. As with any arithmetic, it is not rounded until it is stored.
inline Value as_result_for(Value x, Value y) {
  if (y.dtype() != compute_type(x.dtype())) return cast(y, x.dtype());
  return {y.node(), x.dtype(), y.strength()};
}

/// An int64 one for each element of `x`, which in a kernel with parts may not be the widest.
inline Value ones_like(Value x) { return where(true, 1, cast(x, DType::Int64)); }

/// Whether an optional term is there. See Parameter::drops_zero.
inline bool is_given(Value term) { return term.present() && term.constant() != 0; }

}  // namespace lanewise::ops
