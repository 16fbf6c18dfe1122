// Tensors to and from other libraries, through DLPack 1.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "lanewise/tensor.h"

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "DLPack 1.3 is needed");

namespace lanewise::dlpack {

/// A tensor type's `__dlpack_c_exchange_api__`, which answers without the interpreter.
using Exchange = DLPackExchangeAPI;

/// Null if the type has none.
const Exchange* exchange_of(PyTypeObject* type);

/// Unlike Device::dlpack_type it may be Metal's, since the functions here convert its buffers.
DLDeviceType type_of(Device device);

/// The stream on which a library now queues its work for a device.
Stream current_stream(const Exchange& exchange, Device device);

/// Errors continue a sentence that starts with the argument's name. Strides may be null. On Metal
/// the address means nothing: only `to_tensor` gives one.
View view_of(const DLTensor& tensor);

/// The same as a tensor that keeps `owner` alive.
Tensor to_tensor(const DLTensor& tensor, bool writable, nanobind::handle owner);

/// A capsule that keeps the tensor alive.
PyObject* to_capsule(const Tensor& tensor, bool versioned);

/// Takes a tensor from anything with `__dlpack__`, ordered after its work on the default stream.
/// It is read-only unless a write is sure to reach the object, and to be allowed.
Tensor from_object(nanobind::handle object);

}  // namespace lanewise::dlpack
