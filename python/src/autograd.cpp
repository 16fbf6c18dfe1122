// Which calls go to PyTorch, and by which way: plain tensors straight to node.cpp, and all the rest
// through lanewise._autograd.calls.
#include "autograd.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "described.h"
#include "formula.h"
#include "launch.h"
#include "module.h"

namespace lanewise {
namespace {

using namespace nb::literals;

bool is_number(PyObject* object) {
  return object == Py_None || PyFloat_CheckExact(object) || PyLong_CheckExact(object) ||
         PyBool_Check(object);
}

bool needs_pytorch(nb::handle object) {
  return !is_number(object.ptr()) && Caller::needs_pytorch(object);
}

/// Whether there are only numbers and ordinary tensors of one device, in ordinary autograd.
bool is_plain(std::span<const nb::handle> arguments) {
  std::optional<Device> common;
  for (const nb::handle& argument : arguments) {
    for (PyObject* const entry : entries_of(argument)) {
      if (is_number(entry)) continue;
      const std::optional<Device> device = Caller::plain_device(entry);
      if (!device || (common && device != common)) return false;
      common = device;
    }
  }
  return Caller::is_in_reverse_mode_alone();
}

nb::list list_of(std::span<const nb::handle> objects) {
  nb::list list;
  for (const nb::handle object : objects) list.append(object);
  return list;
}

/// What a call without autograd would say of an object that it cannot take; otherwise empty.
std::string why_no_tensor(nb::handle object) {
  try {
    to_tensor(object);
    return {};
  } catch (const TypeError& error) {
    return error.what();
  }
}

/// Binds a call, which checks it, and leaves it at that.
class Checker : public Caller {
 public:
  Checker() : Caller(Gradients::Ignored) {}
  void run(Plan& /*plan*/, Stream /*stream*/) override {}
};

}  // namespace

std::vector<nb::object> run_in_any_mode(const Formula& formula,
                                        std::span<const nb::handle> arguments) {
  if (std::ranges::any_of(arguments, needs_pytorch)) {
    return nb::cast<std::vector<nb::object>>(
        call_python(autograd_module("calls").attr("apply"), formula, list_of(arguments)));
  }
  Caller caller(Caller::Gradients::Ignored);
  const std::vector<Argument> lent = lend_arguments(caller, formula.kernel.definition(), arguments);
  return caller.finish_each(formula.kernel(lent, {}, caller.options()));
}

std::optional<nb::object> turn_to_pytorch(nb::handle callable, const KernelCall& call) {
  if (std::ranges::none_of(call.arguments, needs_pytorch) && !needs_pytorch(call.out) &&
      !needs_pytorch(call.skip_if)) {
    return {};
  }
  Formula formula{nb::borrow(callable), call.kernel};
  if (call.twin == nullptr && call.out.is_none() && call.skip_if.is_none() &&
      is_plain(call.arguments)) {
    const std::vector<nb::object> results = record(formula, call.arguments, Py_None, Py_None);
    return results.size() > 1 ? nb::tuple(nb::cast(results))
           : results.empty()  ? nb::none()
                              : results[0];
  }
  if (!call.given.empty())
    formula.choices = call_python(callable.attr("_choices"), list_of(call.given));
  if (call.twin != nullptr) {
    return call_python(autograd_module("in_place").attr("call"), formula,
                       Formula{formula.owner, *call.twin, formula.choices},
                       list_of(call.arguments));
  }
  return call_python(autograd_module("calls").attr("call"), formula, list_of(call.arguments),
                     call.out, call.skip_if);
}

void bind_autograd(nb::module_& module) {
  using Objects = const std::vector<nb::handle>&;
  nb::class_<Formula>(module, "Formula")
      .def(
          "__init__",
          [](Formula* self, nb::handle kernel) {
            new (self) Formula{nb::borrow(kernel), kernel_of(kernel)};
          },
          "kernel"_a)
      .def_ro("owner", &Formula::owner)
      .def_prop_ro("choices",
                   [](const Formula& self) { return self.choices ? self.choices : nb::dict(); })
      .def_prop_ro("name", [](const Formula& self) { return self.kernel.definition().name; })
      .def_prop_ro("tensors",
                   [](const Formula& self) { return self.kernel.definition().tensors.size(); })
      .def_prop_ro("parameters",
                   [](const Formula& self) {
                     std::vector<std::string> names = self.kernel.definition().tensors;
                     std::ranges::copy(self.kernel.definition().scalars, std::back_inserter(names));
                     return names;
                   })
      .def(
          "check",
          [](const Formula& self, Objects arguments) {
            Checker caller;
            self.kernel(lend_arguments(caller, self.kernel.definition(), arguments), {},
                        caller.options());
          },
          "arguments"_a)
      .def(
          "launch",
          [](const Formula& self, Objects arguments, nb::handle out, nb::handle skip_if) {
            return launch(self.kernel, arguments, out, skip_if);
          },
          "arguments"_a, "out"_a.none(), "skip_if"_a.none())
      .def(
          "record",
          [](const Formula& self, Objects arguments, nb::handle skip_if, nb::handle trace) {
            return record(self, arguments, skip_if, trace);
          },
          "arguments"_a, "skip_if"_a.none(), "trace"_a.none());
  module.def("needs_pytorch", Caller::needs_pytorch, "argument"_a.none());
  module.def("why_no_tensor", why_no_tensor, "object"_a);
  bind_identity(module);
  bind_node(module);
  bind_outline(module);
}

}  // namespace lanewise
