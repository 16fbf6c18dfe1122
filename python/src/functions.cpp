// The registry's operations as Python's functions: on tensors, and on a kernel's values.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "autograd.h"
#include "callable.h"
#include "formula.h"
#include "launch.h"
#include "module.h"
#include "naming.h"
#include "operands.h"
#include "ops/registry.h"
#include "tracing.h"

namespace lanewise {
namespace {

using Kind = ops::Parameter::Kind;

std::vector<Callable::Parameter> parameters_of(const ops::Operation& operation, bool in_place) {
  std::vector<Callable::Parameter> all;
  for (const ops::Parameter& own : operation.parameters) {
    all.emplace_back(own.name, own.fallback ? nb::cast(*own.fallback) : nb::object());
  }
  if (!in_place) all.emplace_back("out", nb::none());
  return all;
}

const char* python_name(Kind kind) {
  switch (kind) {
    case Kind::Tensor:
    case Kind::TensorOrNumber: return "tensor";
    case Kind::Scalar:
    case Kind::Seed: return "scalar";
    case Kind::DType: return "dtype";
    case Kind::Rounding: return "rounding";
    case Kind::Flag: return "flag";
    case Kind::Word: return "word";
  }
  return nullptr;
}

nb::handle operand_for(const ops::Parameter& parameter, nb::handle object) {
  if (!parameter.drops_zero ||
      !(PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr())))
    return object;
  return PyObject_IsTrue(object.ptr()) != 0 ? object : Py_False;
}

/// An operation, or its in-place twin.
class PythonFunction : public Callable {
 public:
  PythonFunction(const ops::Entry& operation, bool in_place)
      : Callable(text(operation.public_name(), in_place ? "_" : ""),
                 parameters_of(operation, in_place),
                 std::min(operation.positional, operation.parameters.size()),
                 "positional arguments", "others"),
        operation(operation),
        in_place(in_place) {}

  nb::object call(nb::handle self, std::span<const nb::handle> objects) const override {
    const ops::Variant& variant = operation.with(choices_in(objects));
    std::array<nb::handle, ops::kMostOperands> operands;
    for (size_t k = 0; const size_t place : variant.places())
      operands.at(k++) = operand_for(operation.parameters[place], objects[place]);
    const KernelCall call{variant.kernel(),
                          std::span(operands).first(variant.places().size()),
                          in_place ? nb::handle(Py_None) : objects[operation.parameters.size()],
                          Py_None,
                          in_place ? &variant.twin() : nullptr,
                          objects.first(operation.parameters.size())};
    if (traced_codes(operands[0]) != nullptr || is_traced(call.arguments)) {
      return trace(variant, call);
    }
    if (operation.is_differentiable) {
      if (std::optional<nb::object> result = turn_to_pytorch(self, call)) return *result;
    }
    if (operation.results != ops::kSomeResults) return launch(variant, call);
    return lanewise::launch(call.kernel, call.arguments, call.out, Py_None);
  }

  Formula formula(const nb::dict& choices) const {
    std::vector<nb::object> kept;
    for (const ops::Parameter& parameter : operation.parameters)
      kept.push_back(choices.attr("get")(parameter.name,
                                         nb::cast(parameter.fallback.value_or(ops::kNoValue))));
    const ops::Variant& variant =
        operation.with(choices_in(std::vector<nb::handle>(kept.begin(), kept.end())));
    return {nb::find(this), in_place ? variant.twin() : variant.kernel(), choices};
  }

  const ops::Entry& operation;
  const bool in_place;

 private:
  ops::Choices choices_in(std::span<const nb::handle> objects) const {
    ops::Choices choices{};
    size_t next = 0;
    for (size_t place = 0; const ops::Parameter& parameter : operation.parameters) {
      if (parameter.is_choice()) choices.at(next++) = choice_of(parameter, objects[place]);
      ++place;
    }
    return choices;
  }

  int choice_of(const ops::Parameter& parameter, nb::handle object) const {
    const auto expect = [&](bool is_right, std::string_view need) {
      if (is_right) return;
      fail(parameter.name, " is a ", nb::inst_name(object).c_str(), ", but must be ", need);
    };
    if (parameter.kind == Kind::DType) {
      return static_cast<int>(naming([&] { return to_dtype(object); }, name(), ": "));
    }
    if (parameter.kind == Kind::Flag) {
      expect(PyBool_Check(object.ptr()), "True or False");
      return object.is(Py_True) ? 1 : 0;
    }
    if (parameter.kind == Kind::Rounding && object.is_none()) return ops::kDefaultRounding;
    expect(nb::isinstance<nb::str>(object), "a string");
    const auto word = nb::cast<std::string_view>(object);
    if (parameter.kind == Kind::Word) return parameter.choice_of(word, operation.name);
    return static_cast<int>(naming([&] { return parse_rounding(word); }, name(), ": "));
  }

  /// Null unless `x` is a Quantized inside a kernel, and the result is to be one too.
  const PythonQuantized* traced_codes(nb::handle x) const {
    const PythonQuantized* found = operation.codes == ops::Codes::Kept ? as_quantized(x) : nullptr;
    return found != nullptr && !found->quantization ? found : nullptr;
  }

  /// New codes, with `input`'s own objects for the scale and the zero point that they keep.
  PythonQuantized with_codes(nb::handle codes, const PythonQuantized& input, DType dtype) const {
    const std::optional<Quantization> fixed = operation.fixed_quantization(dtype);
    if (!fixed) return {nb::borrow(codes), input.scale, input.zero_point, input.quantization};
    return {nb::borrow(codes), nb::float_(std::bit_cast<double>(fixed->scale().scalar().bits)),
            nb::int_(static_cast<int64_t>(fixed->zero_point().scalar().bits)),
            input.quantization ? fixed : std::nullopt};
  }

  /// Adds the operation to the kernel that is being traced.
  nb::object trace(const ops::Variant& variant, const KernelCall& call) const {
    if (in_place) fail("nothing changes in place inside a kernel; use ", operation.name);
    refuse_out(name(), call.out);
    const PythonQuantized* const input = traced_codes(call.arguments[0]);
    std::vector<Value> values;
    for (const nb::handle object : call.arguments) {
      values.push_back(input != nullptr && values.empty()
                           ? dequantize(to_value(input->codes), to_value(input->scale),
                                        to_value(input->zero_point))
                           : to_value(object));
    }
    const std::vector<Value> results = variant.trace(values);
    if (results.size() > 1) return nb::tuple(nb::cast(results));
    if (input == nullptr) return nb::cast(results[0]);

    const DType dtype = to_value(input->codes).dtype();
    PythonQuantized made = with_codes(input->codes, *input, dtype);
    made.codes =
        nb::cast(quantize(results[0], to_value(made.scale), to_value(made.zero_point), dtype));
    return nb::cast(std::move(made));
  }

  Argument lend(Caller& caller, size_t place, nb::handle object) const {
    const ops::Parameter& parameter = operation.parameters[place];
    if (parameter.kind == Kind::Tensor) return caller.tensors(object);
    const Argument argument = caller.argument(object, operation.name, parameter.name);
    return parameter.kind == Kind::Seed ? ops::as_seed(argument) : argument;
  }

  /// A place for each result, or none.
  std::span<const Tensors> lend_out(Caller& caller, nb::handle out, std::span<Tensors> into) const {
    if (out.is_none()) return {};
    if (into.size() == 1) {
      into[0] = caller.written(out);
      return into;
    }
    const bool fits = nb::isinstance<nb::tuple>(out) && nb::len(out) == into.size();
    for (size_t k = 0; k < into.size(); ++k) {
      if (fits) into[k] = caller.written(nb::object(out[k]));
      if (!into[k]) fail("out must be a tuple with a place for each of ", into.size(), " results");
    }
    return into;
  }

  nb::object launch(const ops::Variant& variant, const KernelCall& call) const {
    std::array<nb::object, ops::kMostOperands> kept;
    const std::span objects = std::span(kept).first(call.arguments.size());
    for (size_t k = 0; k < objects.size(); ++k) objects[k] = nb::borrow(call.arguments[k]);
    unwrap_host_scalars(objects);
    if (operation.codes != ops::Codes::Refused &&
        (std::ranges::any_of(objects, has_codes) || has_codes(call.out))) {
      return launch_on_codes(variant, call, objects);
    }

    Caller caller;
    std::array<Argument, ops::kMostOperands> lent;
    const std::span arguments = std::span(lent).first(objects.size());
    for (size_t k = 0; k < objects.size(); ++k) {
      arguments[k] = lend(caller, variant.places()[k], objects[k]);
    }
    if (in_place) caller.mark_written(call.arguments[0]);
    std::array<Tensors, ops::kMostResults> places;
    const std::span out = lend_out(caller, call.out, std::span(places).first(operation.results));
    const Kernel& kernel = in_place ? variant.twin() : variant.kernel();
    nb::object made = caller.finish(kernel(arguments, out, {.host = &caller}));
    if (in_place) return nb::borrow(call.arguments[0]);
    return call.out.is_none() ? made : nb::borrow(call.out);
  }

  nb::object launch_on_codes(const ops::Variant& variant, const KernelCall& call,
                             std::span<nb::object> objects) const {
    // A copy that no other thread can change while the interpreter lock is released.
    if (nb::isinstance<nb::list>(objects[0])) objects[0] = nb::tuple(objects[0]);
    const Definition& kernel = call.kernel.definition();
    Caller caller;
    std::array<Operand, ops::kMostOperands> lent;
    const std::span operands = std::span(lent).first(objects.size());
    for (size_t k = 0; k < objects.size(); ++k) {
      std::optional<Operand> codes = lend_quantized(caller, objects[k], kernel, k);
      operands[k] = codes ? std::move(*codes) : lend(caller, variant.places()[k], objects[k]);
    }
    if (in_place) {
      variant.run_in_place(operands, caller.options());
      lend_place(caller, objects[0], kernel);  // notes that it was written
      caller.finish();
      return nb::borrow(call.arguments[0]);
    }
    nb::object made = caller.finish(
        variant.run(operands, {.out = lend_place(caller, call.out, kernel), .host = &caller}));
    if (!call.out.is_none()) return nb::borrow(call.out);
    const bool is_codes = operation.codes == ops::Codes::Kept && operands[0].is_quantized();
    return is_codes ? as_codes(made, objects[0]) : made;
  }

  /// The Quantized, or the list of them, that new codes are. `x` is the input.
  nb::object as_codes(nb::handle made, nb::handle x) const {
    if (!nb::isinstance<nb::list>(made)) {
      const PythonQuantized& input = *as_quantized(x);
      return nb::cast(with_codes(made, input, input.quantization->dtype()));
    }
    nb::list list;
    for (const nb::handle codes : made) {
      list.append(as_codes(codes, is_sequence(x) ? nb::object(x[list.size()]) : nb::borrow(x)));
    }
    return list;
  }
};

nb::list describe_parameters(const PythonFunction& function) {
  nb::list all;
  for (const ops::Parameter& parameter : function.operation.parameters) {
    nb::dict one;
    one["name"] = parameter.name;
    one["kind"] = python_name(parameter.kind);
    if (parameter.fallback) one["default"] = *parameter.fallback;
    if (parameter.sample) one["sample"] = *parameter.sample;
    all.append(one);
  }
  return all;
}

}  // namespace

void bind_functions(nb::module_& module) {
  using Self = const PythonFunction&;
  nb::class_<PythonFunction, Callable>(module, "Function")
      .def("__init__",
           [](PythonFunction* self, std::string_view name) {
             const bool in_place = name.ends_with('_');
             name.remove_suffix(in_place ? 1 : 0);
             new (self) PythonFunction(ops::find(name), in_place);
           })
      .def("_formula", &PythonFunction::formula)
      .def_prop_ro("_parameters", describe_parameters)
      .def_prop_ro("_doc", [](Self self) { return self.operation.doc; })
      .def_prop_ro("_positional", [](Self self) { return self.operation.positional; })
      .def_prop_ro("_results", [](Self self) { return self.operation.results; })
      .def_prop_ro("_is_differentiable", [](Self self) { return self.operation.is_differentiable; })
      .def_ro("_in_place", &PythonFunction::in_place);
  module.def("function_names", [] {
    std::vector<std::string> names;
    for (const ops::Entry& entry : ops::all()) {
      if (entry.part_of.empty()) names.emplace_back(entry.name);
      if (entry.has_twin) names.push_back(text(entry.name, "_"));
    }
    return names;
  });
}

}  // namespace lanewise
