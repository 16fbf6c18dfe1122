// From Python's objects to the library's.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "dlpack.h"
#include "gil.h"
#include "lanewise/kernel.h"

namespace nb = nanobind;

namespace lanewise {

/// lanewise._interop, which knows NumPy's and PyTorch's ways.
nb::handle interop();

/// Calls a function that is written in Python; gil.h says why not directly.
template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  return or_halt([&] { return function(std::forward<Arguments>(arguments)...); });
}

/// A name, or NumPy's or PyTorch's own object.
DType to_dtype(nb::handle object);
Device to_device(nb::handle object);

/// Nothing if the object is not None, a bool or a number.
std::optional<Scalar> to_scalar(nb::handle object);

/// Inside a kernel: a Value, a number, or None.
Value to_value(nb::handle object);

/// A tensor of `view`'s memory, which keeps `owner` alive. It lets go of `held` just before that.
Tensor owning(const View& view, nb::handle owner, std::shared_ptr<void> held = {});

/// The object that `owning` was given, or null.
nb::handle owner_of(const Tensor& tensor);

bool is_numpy(nb::handle object);

inline bool is_sequence(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

/// Any library's tensor, without a copy. Errors continue a sentence that starts with its name.
Tensor to_tensor(nb::handle object);

/// The same, borrowed, for a type that has an exchange. On Metal it has no address; see mps.h.
View describe(const dlpack::Exchange& exchange, nb::handle object);

nb::tuple to_tuple(std::span<const int64_t> numbers);

}  // namespace lanewise
