#pragma once

#include "core/shape.h"
#include "lanewise/tensor.h"

namespace lanewise {

/// A tensor without its memory. It stands for an input that a backward pass does not read, for the
/// memory order of a forward pass, or for a tensor that a compiler is only tracing.
struct Described {
  Shape shape;
  Shape strides;
  DType dtype;
  Device device;

  static Described of(const View& view, Device device) {
    return {{view.shape, view.shape + view.rank},
            {view.strides, view.strides + view.rank},
            view.dtype,
            device};
  }

  View view() const {
    return {nullptr, shape.data(), strides.data(), static_cast<int16_t>(shape.size()),
            dtype,   true,         device};
  }
};

}  // namespace lanewise
