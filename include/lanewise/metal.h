// Tensors in the caller's Metal buffers. A Stream's handle is an id<MTLCommandQueue>.
//
// Objects pass as void*: a pointer of metal-cpp, or `(__bridge void*)object` in Objective-C++.
#pragma once

#include <cstddef>

#include "lanewise/tensor.h"

namespace lanewise::metal {

/// The id<MTLDevice> of a device such as "metal:0".
void* native_device(Device device);

/// A view of an id<MTLBuffer> from an offset in bytes. It retains the buffer.
Tensor tensor(void* buffer, size_t offset, DType dtype, Shape shape, Shape strides = {});

struct Location {
  /// An id<MTLBuffer>, valid as long as the tensor.
  void* buffer;
  /// The bytes before the element whose indices are all zero.
  size_t offset;
};

Location locate(const Tensor& tensor);

}  // namespace lanewise::metal
