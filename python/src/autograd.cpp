// What lanewise._autograd builds on: recorded graphs, their derivatives, and the way there.
#include "autograd.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "autodiff/slopes.h"
#include "caller.h"
#include "module.h"
#include "trace/recording.h"

namespace lanewise {
namespace {

using namespace nb::literals;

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

std::optional<nb::object> turn_to_pytorch(nb::handle callable, const KernelCall& call) {
  const auto needs_it = [](nb::handle object) {
    PyObject* const raw = object.ptr();
    if (raw == Py_None || PyFloat_CheckExact(raw) || PyLong_CheckExact(raw)) return false;
    return Caller::needs_pytorch(object);
  };
  if (std::ranges::none_of(call.arguments, needs_it) && !needs_it(call.out) &&
      !needs_it(call.skip_if)) {
    return {};
  }
  static PyObject* in_python = nullptr;
  if (in_python == nullptr) {
    in_python =
        nb::getattr(nb::module_::import_("lanewise._autograd.calls"), "call").release().ptr();
  }
  nb::list arguments;
  for (const nb::handle argument : call.arguments) arguments.append(argument);
  return call_python(in_python, callable, nb::cast(&call.kernel, nb::rv_policy::reference),
                     arguments, call.out, call.skip_if, call.in_place);
}

void bind_autograd(nb::module_& module) {
  bind_argument_type(module);
  bind_recording(module);
  module.def("gradients", [](nb::handle results, nb::handle seeds, nb::handle inputs) {
    return to_list(gradients(to_values(results), to_values(seeds), to_values(inputs)));
  });
  module.def("needs_pytorch", Caller::needs_pytorch, "argument"_a.none());
  nb::class_<Kernel>(module, "Formula")
      .def_prop_ro("tensors", [](const Kernel& self) { return self.definition().tensors; })
      .def_prop_ro("scalars", [](const Kernel& self) { return self.definition().scalars; })
      .def("trace", [](const Kernel& self, nb::handle arguments) {
        return self.definition().body(to_values(arguments)).at(0);
      });
}

}  // namespace lanewise
