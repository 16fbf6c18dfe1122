// DLPack's binary interface, version 1.
#pragma once

#include <Python.h>

#include <cstdint>

#include "lanewise/tensor.h"

namespace lanewise::dlpack {

struct Type {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct Description {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  Type type;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

/// In a capsule named "dltensor".
struct Legacy {
  Description tensor;
  void* context;
  void (*release)(Legacy*);
};

/// In a capsule named "dltensor_versioned".
struct Versioned {
  static constexpr uint64_t kReadOnly = 1;

  uint32_t major;
  uint32_t minor;
  void* context;
  void (*release)(Versioned*);
  uint64_t flags;
  Description tensor;
};

/// A tensor type's `__dlpack_c_exchange_api__`, which answers without the interpreter.
struct Exchange {
  uint32_t major;
  uint32_t minor;
  const void* previous;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*describe)(PyObject* tensor, Description* into);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

/// Null if the type has none.
const Exchange* exchange_of(PyTypeObject* type);

/// The stream on which a library now queues its work for a device.
Stream current_stream(const Exchange& exchange, Device device);

/// Errors continue a sentence that starts with the argument's name. Strides may be null.
View view_of(const Description& tensor);

/// A capsule that keeps the tensor alive.
PyObject* to_capsule(const Tensor& tensor, bool versioned);

/// Takes a tensor from anything with `__dlpack__`, ordered after its work on the default stream.
Tensor from_object(PyObject* object);

}  // namespace lanewise::dlpack
