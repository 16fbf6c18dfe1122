// What lanewise._autograd builds on: recorded graphs, their derivatives, and a way past Python for
// the calls that need neither.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstddef>

#include "autodiff/slopes.h"
#include "caller.h"
#include "module.h"
#include "trace/recording.h"

namespace lanewise {
namespace {

using namespace nb::literals;

bool needs_pytorch(nb::handle object) {
  PyObject* const raw = object.ptr();
  if (PyFloat_CheckExact(raw) || PyLong_CheckExact(raw) || raw == Py_None) return false;
  return Caller::needs_pytorch(object);
}

bool any_needs_pytorch(nb::handle positional, nb::handle named) {
  for (const nb::handle argument : nb::borrow<nb::tuple>(positional)) {
    if (needs_pytorch(argument)) return true;
  }
  PyObject* argument = nullptr;
  for (Py_ssize_t at = 0; named.is_valid() && PyDict_Next(named.ptr(), &at, nullptr, &argument);) {
    if (needs_pytorch(argument)) return true;
  }
  return false;
}

/// Hands `self._native`, or `self.__call__` if an argument needs PyTorch, to `call`.
template <class Test, class Call>
PyObject* route(PyObject* self, Test is_for_pytorch, Call call) {
  static PyObject* const native = PyUnicode_InternFromString("_native");
  static PyObject* const general = PyUnicode_InternFromString("__call__");
  try {
    return call(nb::getattr(self, is_for_pytorch() ? general : native).ptr());
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* route_tuple(PyObject* self, PyObject* positional, PyObject* named) {
  return route(
      self, [&] { return any_needs_pytorch(positional, named); },
      [&](PyObject* target) { return PyObject_Call(target, positional, named); });
}

PyObject* route_vector(PyObject* self, PyObject* const* items, size_t count, PyObject* names) {
  const Py_ssize_t all = PyVectorcall_NARGS(count) + (names != nullptr ? Py_SIZE(names) : 0);
  return route(
      self, [&] { return std::any_of(items, items + all, needs_pytorch); },
      [&](PyObject* target) { return PyObject_Vectorcall(target, items, count, names); });
}

/// A base whose instances can be called without a tuple and a dict being made.
nb::object vector_callable() {
  struct Instance {
    PyObject head;
    vectorcallfunc call;
  };
  const newfunc make = [](PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* const self = type->tp_alloc(type, 0);
    if (self != nullptr) reinterpret_cast<Instance*>(self)->call = route_vector;
    return self;
  };
  std::array slots{PyType_Slot{Py_tp_new, reinterpret_cast<void*>(make)}, PyType_Slot{}};
  PyType_Spec spec{"lanewise._core.VectorCallable", sizeof(Instance), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type.is_valid()) throw nb::python_error();
  reinterpret_cast<PyTypeObject*>(type.ptr())->tp_vectorcall_offset = offsetof(Instance, call);
  return type;
}

// torch.compile can read only a __call__ that is written in Python, but its frame would add a
// fifth to a small call. So the method stays in the class, and the interpreter's slots skip it.
void shorten_calls(const nb::type_object& given) {
  auto* const type = reinterpret_cast<PyTypeObject*>(given.ptr());
  type->tp_call = route_tuple;
  if (type->tp_vectorcall_offset > 0) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

std::vector<Value> to_values(nb::handle sequence) {
  std::vector<Value> values;
  for (const nb::handle item : sequence) values.push_back(to_value(item));
  return values;
}

nb::list to_list(const std::vector<Value>& values) {
  nb::list list;
  for (const Value& value : values) list.append(value.present() ? nb::cast(value) : nb::none());
  return list;
}

const char* kind_of(const Node& result) {
  if ((result.depends & kOnReduction) == 0) return "elements";
  return (result.depends & kOnTotal) != 0 ? "total" : "per_tensor";
}

void bind_argument_type(nb::module_& module) {
  using Form = ArgumentType::Form;
  nb::enum_<Form>(module, "Form")
      .value("ABSENT", Form::Absent)
      .value("CONSTANT", Form::Constant)
      .value("NUMBER", Form::Number)
      .value("SCALAR", Form::Scalar)
      .value("ZERO_DIM", Form::ZeroDim)
      .value("TENSOR", Form::Tensor);
  nb::class_<ArgumentType>(module, "ArgumentType")
      .def(
          "__init__",
          [](ArgumentType* self, Form form, nb::handle dtype, uint64_t constant) {
            new (self) ArgumentType{form, to_dtype(dtype), false, constant};
          },
          "form"_a, "dtype"_a = "bool", "constant"_a = 0);
}

void bind_recording(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def_prop_ro("results",
                   [](const Recording& self) {
                     nb::list all;
                     for (const auto [node, dtype] : self.results) {
                       all.append(nb::make_tuple(kind_of(self.graph[node]), name(dtype), node));
                     }
                     return all;
                   })
      .def_prop_ro("reductions",
                   [](const Recording& self) {
                     nb::list all;
                     for (const Reduced& one : self.reductions) {
                       all.append(nb::make_tuple(one.is_maximum, one.over == Over::Tensor));
                     }
                     return all;
                   })
      .def_prop_ro("written",
                   [](const Recording& self) {
                     std::vector<int> slots(self.effects.size());
                     std::ranges::transform(self.effects, slots.begin(), &Effect::slot);
                     return slots;
                   })
      .def_prop_ro("uses_position",
                   [](const Recording& self) { return self.graph.contains(Op::IndexLow); })
      .def_ro("may_skip", &Recording::may_skip)
      .def("reads", &Recording::reads)
      .def("assigns_from", &Recording::assigns_from)
      .def("uses_bits_of", &Recording::uses_bits_of)
      .def("fits",
           [](const Recording& self, nb::handle given) { return self.fits(to_values(given)); })
      .def("replay", [](const Recording& self, nb::handle arguments, nb::handle totals) {
        const Recording::Replay made = self.replay(to_values(arguments), to_values(totals));
        return nb::make_tuple(to_list(made.results), to_list(made.reduced), to_list(made.totals));
      });
}

}  // namespace

void bind_autograd(nb::module_& module) {
  bind_argument_type(module);
  bind_recording(module);
  module.def("gradients", [](nb::handle results, nb::handle seeds, nb::handle inputs) {
    return to_list(gradients(to_values(results), to_values(seeds), to_values(inputs)));
  });
  module.def("needs_pytorch", any_needs_pytorch);
  module.attr("VectorCallable") = vector_callable();
  module.def("shorten_calls", shorten_calls,
             "Sends a class's calls straight to `_native`, unless an argument needs PyTorch.");
}

}  // namespace lanewise
