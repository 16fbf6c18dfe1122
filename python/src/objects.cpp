#include "objects.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/nibbles.h"
#include "core/shape.h"
#include "core/text.h"
#include "mps.h"

namespace lanewise {
namespace {

struct Release {
  std::shared_ptr<void> held;

  void operator()(void* object) {
    held.reset();
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(object));
  }
};

/// What NumPy's `__array_struct__` points to.
struct ArrayStruct {
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;
  void* data;
};

/// A NumPy type, or null while nothing has imported NumPy.
PyTypeObject* numpy_type(PyTypeObject*& known, const char* name) {
  PyObject* const numpy =
      known == nullptr ? PyDict_GetItemString(PyImport_GetModuleDict(), "numpy") : nullptr;
  if (numpy != nullptr)
    known = reinterpret_cast<PyTypeObject*>(nb::getattr(numpy, name).release().ptr());
  return known;
}

bool is_instance(nb::handle object, PyTypeObject* type) {
  return type != nullptr && PyObject_TypeCheck(object.ptr(), type) != 0;
}

std::string first_line(const nb::python_error& error) {
  const std::string message = nb::str(error.value()).c_str();
  return message.substr(0, message.find('\n'));
}

Tensor from_numpy(nb::handle array) {
  static const nb::handle dtype_name = nb::getattr(interop(), "numpy_dtype_name").release();
  const nb::object dtype = array.attr("dtype");
  const nb::object name = dtype_name(dtype);
  if (name.is_none()) throw TypeError(text("has the unsupported dtype ", nb::str(dtype).c_str()));
  const bool is_subclass = PyType_HasFeature(Py_TYPE(array.ptr()), Py_TPFLAGS_HEAPTYPE) != 0;
  if (is_subclass && nb::hasattr(array, "_mask")) {
    throw TypeError("is a masked array, whose mask would be lost; filled() gives its values");
  }
  const DType type = parse_dtype(nb::cast<std::string_view>(name));
  if (is_nibble(type)) {
    const Tensor bytes = from_numpy(call_python(interop().attr("numpy_packed"), array));
    return {static_cast<const void*>(bytes.data()),
            type,
            nb::cast<Shape>(array.attr("shape")),
            {},
            {},
            bytes.owner()};
  }
  const nb::object capsule = array.attr("__array_struct__");
  const auto& found = *static_cast<ArrayStruct*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  const Shape shape(found.shape, found.shape + found.rank);
  Shape strides(found.rank);
  for (int d = 0; d < found.rank; ++d) {
    if (shape[d] > 1 && found.strides[d] % found.item_size != 0) {
      throw ValueError("has strides that are not whole elements");
    }
    strides[d] = found.strides[d] / found.item_size;
  }
  return owning({found.data,
                 shape.data(),
                 strides.data(),
                 static_cast<int16_t>(found.rank),
                 type,
                 (found.flags & ArrayStruct::kWritable) != 0,
                 {}},
                array);
}

/// DLPack does not tell that PyTorch negates a view lazily, or has freed the storage under it.
void refuse_unusable(nb::handle object, const View& view) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  if (!nb::hasattr(object.type(), is_neg)) return;
  if (object.attr(is_neg)().is(Py_True)) {
    throw TypeError("is a negated view; resolve_neg() gives its values");
  }
  const auto offset = nb::cast<uintptr_t>(object.attr(storage_offset)()) * size_of(view.dtype);
  if (reinterpret_cast<uintptr_t>(view.data) == offset && count_of(shape_of(view)) != 0) {
    if (interop().attr("is_sharded")(object).is(Py_False)) throw ValueError("has no memory");
    throw TypeError("is a DTensor, which this function does not take; call it on to_local()");
  }
}

/// What to tell a caller who gave this in the place of a tensor.
const char* tensor_need(nb::handle object) {
  if (nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object)) {
    return "a kernel takes no strings: only tensors, numbers, bools and None";
  }
  // Generators, a dict's values and the like.
  if (!is_sequence(object) && nb::hasattr(object, "__iter__") && !nb::hasattr(object, "shape")) {
    return "must be a tensor; several tensors must come in a list or a tuple, so use list(...)";
  }
  return "must be a tensor; lanewise.asarray makes one from plain data";
}

}  // namespace

nb::handle interop() {
  static PyObject* module = nullptr;
  if (module == nullptr) module = nb::module_::import_("lanewise._interop").release().ptr();
  return module;
}

DType to_dtype(nb::handle object) {
  const nb::object name =
      nb::isinstance<nb::str>(object) ? nb::borrow(object) : interop().attr("dtype_name")(object);
  return parse_dtype(nb::cast<std::string_view>(name));
}

Device to_device(nb::handle object) { return Device(nb::str(object).c_str()); }

bool is_numpy(nb::handle object) {
  static PyTypeObject* array = nullptr;
  return is_instance(object, numpy_type(array, "ndarray"));
}

std::optional<Scalar> to_scalar(nb::handle object) {
  static PyTypeObject* numpy_scalar = nullptr;
  PyObject* const raw = object.ptr();
  if (object.is_none()) return Scalar();
  if (PyBool_Check(raw)) return Scalar(raw == Py_True);
  if (PyFloat_Check(raw)) return Scalar(PyFloat_AS_DOUBLE(raw));
  if (PyLong_Check(raw)) {
    int64_t number = 0;
    uint64_t large = 0;
    if (nb::try_cast(object, number)) return Scalar(number);
    if (nb::try_cast(object, large)) return Scalar(large);
    throw ValueError(text("the integer ", nb::str(object).c_str(), " does not fit 64 bits"));
  }
  if (!is_instance(object, numpy_type(numpy_scalar, "generic"))) return {};
  const nb::object item = object.attr("item")();
  return is_instance(item, numpy_scalar) ? Scalar(nb::cast<double>(item)) : to_scalar(item);
}

Value to_value(nb::handle object) {
  if (nb::isinstance<Value>(object)) return nb::cast<Value>(object);
  const std::optional<Scalar> scalar = to_scalar(object);
  if (!scalar) {
    throw TypeError(text("a kernel computes with its arguments and with numbers, but got a ",
                         nb::inst_name(object).c_str(), "; pass it as an argument"));
  }
  if (scalar->form == Scalar::Form::Absent) return {};
  switch (scalar->dtype) {
    case DType::Bool: return scalar->bits != 0;
    case DType::Int64: return static_cast<int64_t>(scalar->bits);
    case DType::UInt64: return scalar->bits;
    default: return std::bit_cast<double>(scalar->bits);
  }
}

Tensor owning(const View& view, nb::handle owner, std::shared_ptr<void> held) {
  if (view.rank > kMaxRank)
    throw ValueError(text("has ", view.rank, " dimensions, but the limit is ", kMaxRank));
  Shape shape(view.shape, view.shape + view.rank);
  Shape strides(view.strides, view.strides + (view.strides == nullptr ? 0 : view.rank));
  std::shared_ptr<void> kept(owner.inc_ref().ptr(), Release{std::move(held)});
  if (view.writable)
    return {view.data,          view.dtype,  std::move(shape),
            std::move(strides), view.device, std::move(kept)};
  return {static_cast<const void*>(view.data),
          view.dtype,
          std::move(shape),
          std::move(strides),
          view.device,
          std::move(kept)};
}

nb::handle owner_of(const Tensor& tensor) {
  const bool is_ours = std::get_deleter<Release>(tensor.owner()) != nullptr;
  return is_ours ? static_cast<PyObject*>(tensor.owner().get()) : nullptr;
}

View describe(const dlpack::Exchange& exchange, nb::handle object) {
  DLTensor description;
  if (exchange.dltensor_from_py_object_no_sync(object.ptr(), &description) == 0) {
    const View view = dlpack::view_of(description);
    refuse_unusable(object, view);
    return view;
  }
  const nb::python_error error;
  throw TypeError(
      nb::cast<std::string>(interop().attr("why_unreadable")(object, first_line(error))));
}

Tensor to_tensor(nb::handle object) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<Tensor>(object);
  if (is_numpy(object)) return from_numpy(object);
  if (const dlpack::Exchange* exchange = dlpack::exchange_of(Py_TYPE(object.ptr()))) {
    const View view = describe(*exchange, object);
    return mps::is_metal(view.device) ? mps::keep(*exchange, object) : owning(view, object);
  }
  if (!nb::hasattr(object, "__dlpack__")) {
    throw TypeError(text("is a ", nb::inst_name(object).c_str(), ", but ", tensor_need(object)));
  }
  if (const nb::object why = call_python(interop().attr("why_refused"), object); !why.is_none()) {
    throw TypeError(nb::cast<std::string>(why));
  }
  try {
    return dlpack::from_object(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw TypeError("cannot be shared through DLPack: " + first_line(error));
  }
}

nb::tuple to_tuple(std::span<const int64_t> numbers) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(numbers.size())));
  for (Py_ssize_t i = 0; const int64_t number : numbers)
    PyTuple_SET_ITEM(tuple.ptr(), i++, PyLong_FromLongLong(number));
  return tuple;
}

}  // namespace lanewise
