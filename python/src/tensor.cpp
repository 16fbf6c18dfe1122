// lanewise.Tensor.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "caller.h"
#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "dtype.h"
#include "module.h"
#include "naming.h"
#include "objects.h"

namespace lanewise {
namespace {

using namespace nb::literals;

Tensor moved(const Tensor& tensor, Device device) {
  const OthersMayRun others_may_run;
  return tensor.to(device);
}

void wait_for(Device device, Stream stream = {}) {
  if (device.is_host()) return;
  const OthersMayRun others_may_run;
  synchronize(device, stream);
}

nb::object to_numpy(const Tensor& tensor) {
  const Tensor host = moved(tensor, Device());
  return call_python(interop().attr("numpy_view"), host, reinterpret_cast<uintptr_t>(host.data()),
                     host.writable());
}

nb::object to_number(const Tensor& tensor) {
  if (count_of(tensor.shape()) != 1) {
    throw ValueError(text("a tensor of shape ", tensor.shape(), " is not one number"));
  }
  return to_numpy(tensor).attr("item")();
}

nb::tuple dlpack_device(const Tensor& tensor) {
  return nb::make_tuple(static_cast<int>(dlpack::type_of(tensor.device())), tensor.device().index);
}

nb::object export_tensor(const Tensor& tensor, nb::handle /*stream*/, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy) {
  const Device device = tensor.device();
  const bool elsewhere = !dl_device.is_none() && !dl_device.equal(dlpack_device(tensor));
  const bool versioned = !max_version.is_none() && nb::cast<int>(max_version[0]) >= 1;
  if (elsewhere || copy.is(Py_True) || (!versioned && !tensor.writable())) {
    throw nb::buffer_error(
        "a lanewise.Tensor is shared as it is: not copied, moved or made writable");
  }
  wait_for(device);
  return nb::steal(dlpack::to_capsule(tensor, versioned));
}

/// For use on the default stream, so its own library's work must be over.
Tensor settled(nb::handle object, const char* name) {
  Tensor tensor = naming([&] { return to_tensor(object); }, name);
  const dlpack::Exchange* exchange = dlpack::exchange_of(Py_TYPE(object.ptr()));
  if (exchange != nullptr && !tensor.device().is_host()) {
    const Stream stream = dlpack::current_stream(*exchange, tensor.device());
    if (stream.handle != nullptr) wait_for(tensor.device(), stream);
  }
  return tensor;
}

Tensor import_tensor(nb::handle object, nb::handle device) {
  const Tensor tensor = settled(object, "asarray: x ");
  return device.is_none() ? tensor : moved(tensor, to_device(device));
}

nb::object copy_to(const Tensor& tensor, nb::handle out) {
  const Tensor place = settled(out, "copy_to: out ");
  // The caller refuses what autograd follows, and afterwards tells it of the write.
  Caller caller;
  naming([&] { return caller.options(out).out[0]; }, "copy_to: out ");
  {
    const OthersMayRun others_may_run;
    tensor.copy_to(place);
  }
  return caller.finish();
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor", "A strided view of memory on any device.")
      .def_prop_ro("shape", [](const Tensor& tensor) { return to_tuple(tensor.shape()); })
      .def_prop_ro(
          "strides", [](const Tensor& tensor) { return to_tuple(tensor.strides()); },
          "In elements.")
      .def_prop_ro("dtype", [](const Tensor& tensor) { return dtype_object(tensor.dtype()); })
      .def_prop_ro("device", &Tensor::device)
      .def("as_strided", &Tensor::as_strided, "shape"_a, "strides"_a, "offset"_a = 0,
           "Another view of the same memory. Strides and offset count elements.")
      .def("copy_to", copy_to, "out"_a.none(),
           "Copies into any library's tensor of this shape and dtype, on any device, and gives it.")
      .def("numpy", to_numpy,
           "A view on the CPU. A copy from any other device, or of packed elements.")
      .def("item", to_number, "The value of a one-element tensor. It waits for the device.")
      .def("__bool__", [](const Tensor& tensor) { return nb::bool_(to_number(tensor)); })
      .def("__int__", [](const Tensor& tensor) { return nb::int_(to_number(tensor)); })
      .def("__float__", [](const Tensor& tensor) { return nb::float_(to_number(tensor)); })
      .def(
          "__eq__",
          [](const Tensor&, nb::handle other) {
            if (other.is_none() || !to_scalar(other)) return nb::not_implemented();
            // Python's own answer would be False.
            throw TypeError("a lanewise.Tensor has no operators; compare its item() or numpy()");
          },
          "other"_a.none())
      .def("__reduce__",
           [](const Tensor& tensor) {
             return nb::make_tuple(nb::module_::import_("lanewise").attr("asarray"),
                                   nb::make_tuple(to_numpy(tensor), nb::none(), tensor.device()));
           })
      .def(
          "__array__",
          [](const Tensor& tensor, nb::handle dtype, nb::handle copy) {
            if (copy.is(Py_False) && !tensor.device().is_host()) {
              throw ValueError(text("a tensor on ", tensor.device(), " reaches NumPy as a copy"));
            }
            if (copy.is(Py_False) && is_nibble(tensor.dtype()))
              throw ValueError("a packed tensor reaches NumPy as a copy");
            const nb::module_ numpy = nb::module_::import_("numpy");
            // NumPy 1 does not take copy=None.
            if (copy.is_none()) return numpy.attr("asarray")(to_numpy(tensor), dtype);
            return numpy.attr("array")(to_numpy(tensor), dtype, "copy"_a = copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", export_tensor, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", dlpack_device)
      .def("__repr__", [](const Tensor& tensor) {
        return nb::str(text("Tensor(shape=", tensor.shape(), ", dtype=", tensor.dtype(),
                            ", device=", tensor.device(), ")")
                           .c_str());
      });

  module.def("import_tensor", import_tensor, "x"_a, "device"_a.none());
  module.def(
      "empty",
      [](Shape shape, nb::handle dtype, nb::handle device) {
        const DType type = naming([&] { return to_dtype(dtype); }, "empty: ");
        return Tensor::empty(std::move(shape), type, to_device(device));
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu",
      "A row-major tensor of uninitialized memory.");
}

}  // namespace lanewise
