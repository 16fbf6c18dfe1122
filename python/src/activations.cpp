// The activations and where: on tensors, and on a kernel's values.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>

#include "core/text.h"
#include "module.h"
#include "operands.h"
#include "ops/activation.h"
#include "ops/select.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;

constexpr size_t kMostArguments = 3;
using Objects = std::span<nb::object>;

bool traces(Objects objects) {
  std::array<nb::handle, kMostArguments> handles;
  std::ranges::copy(objects, handles.begin());
  return is_traced(std::span(handles).first(objects.size()));
}

/// Runs a built-in's body within the kernel that is being traced.
Value trace(const Definition& kernel, Objects objects, nb::handle out) {
  refuse_out(kernel.name, out);
  std::vector<Value> values;
  for (const nb::handle object : objects) values.push_back(to_value(object));
  return kernel.body(values)[0];
}

/// New codes, with `input`'s own objects for the scale and the zero point that they keep.
nb::object with_codes(nb::handle codes, const PythonQuantized& input, const Activation& activation,
                      DType dtype) {
  const std::optional<Quantization> fixed = activation.fixed_quantization(dtype);
  if (!fixed) {
    return nb::cast(
        PythonQuantized{nb::borrow(codes), input.scale, input.zero_point, input.quantization});
  }
  return nb::cast(PythonQuantized{nb::borrow(codes),
                                  nb::float_(std::bit_cast<double>(fixed->scale().scalar().bits)),
                                  nb::int_(static_cast<int64_t>(fixed->zero_point().scalar().bits)),
                                  input.quantization ? fixed : std::nullopt});
}

nb::object trace_quantized(const Activation& activation, Objects objects, nb::handle out) {
  const PythonQuantized input = *as_quantized(objects[0]);
  const Value codes = to_value(input.codes);
  objects[0] = nb::cast(dequantize(codes, to_value(input.scale), to_value(input.zero_point)));
  const Value y = trace(activation.formula(), objects, out);
  nb::object result = with_codes(input.codes, input, activation, codes.dtype());
  auto& made = nb::cast<PythonQuantized&>(result);
  made.codes =
      nb::cast(quantize(y, to_value(made.scale), to_value(made.zero_point), codes.dtype()));
  return result;
}

nb::object activate(const Activation& activation, Objects objects, nb::handle out) {
  const Definition& formula = activation.formula();
  const PythonQuantized* const quantized = as_quantized(objects[0]);
  if (quantized && !quantized->quantization) return trace_quantized(activation, objects, out);
  if (traces(objects)) return nb::cast(trace(formula, objects, out));

  // A copy that no other thread can change while the interpreter lock is released.
  if (nb::isinstance<nb::list>(objects[0])) objects[0] = nb::tuple(objects[0]);
  Caller caller;
  std::array<Operand, kMostArguments> operands;
  lend_operands(caller, objects, formula, operands);
  const OperandResults results =
      activation(std::span(operands).first(objects.size()),
                 {.out = lend_place(caller, out, formula), .host = &caller});
  nb::object made = caller.finish(results);
  if (!out.is_none()) return nb::borrow(out);
  if (!operands[0].is_quantized()) return made;

  const auto wrap = [&](nb::handle codes, nb::handle x) {
    const PythonQuantized& input = *as_quantized(x);
    return with_codes(codes, input, activation, input.quantization->dtype());
  };
  if (!nb::isinstance<nb::list>(made)) return wrap(made, objects[0]);
  nb::list list;
  for (const nb::handle codes : made) {
    list.append(wrap(codes, quantized ? objects[0] : nb::object(objects[0][list.size()])));
  }
  return list;
}

nb::object activate_in_place(const Activation& activation, Objects objects) {
  const Definition& formula = activation.formula();
  if (traces(objects)) {
    throw TypeError(
        text(formula.name, "_: nothing changes in place inside a kernel; use ", formula.name));
  }
  nb::object x = objects[0];
  Caller caller;
  std::array<Operand, kMostArguments> operands;
  lend_operands(caller, objects, formula, operands);
  activation.in_place(std::span(operands).first(objects.size()), caller.options());
  lend_place(caller, x, formula);  // notes that it was written
  caller.finish();
  return x;
}

template <class>
using Handle = nb::handle;

/// Binds an activation and its in-place twin. `parameters` are those after x.
template <class... Parameters>
void bind(nb::module_& module, const std::string& name, const char* doc,
          const Parameters&... parameters) {
  const Activation* const found = &activation(name);
  module.def(
      name.c_str(),
      [found](nb::handle x, Handle<Parameters>... others, nb::handle out) {
        std::array objects{nb::borrow(x), nb::borrow(others)...};
        return activate(*found, objects, out);
      },
      "x"_a, parameters..., nb::kw_only(), "out"_a = nb::none(), doc);
  module.def((name + "_").c_str(),
             [found](nb::handle x, Handle<Parameters>... others) {
               std::array objects{nb::borrow(x), nb::borrow(others)...};
               return activate_in_place(*found, objects);
             },
             "x"_a, parameters..., text(name, " in place. It returns x.").c_str());
}

void bind_gelu(nb::module_& module) {
  module.def(
      "gelu",
      [](nb::object x, std::string_view approximate, nb::handle out) {
        return activate(gelu_activation(approximate), {&x, 1}, out);
      },
      "x"_a, "approximate"_a = "none", nb::kw_only(), "out"_a = nb::none(),
      "x * Phi(x), with Phi from erf if approximate is 'none', and from tanh if it is 'tanh'.");
  module.def(
      "gelu_",
      [](nb::object x, std::string_view approximate) {
        return activate_in_place(gelu_activation(approximate), {&x, 1});
      },
      "x"_a, "approximate"_a = "none", "gelu in place. It returns x.");
}

nb::object select(nb::object condition, nb::object a, nb::object b, nb::handle out) {
  const Definition& kernel = where_kernel().definition();
  std::array objects{std::move(condition), std::move(a), std::move(b)};
  if (traces(objects)) return nb::cast(trace(kernel, objects, out));
  Caller caller;
  std::array<Operand, 3> operands;
  lend_operands(caller, objects, kernel, operands);
  const Operand place = lend_place(caller, out, kernel);
  nb::object made = caller.finish(run(where_kernel(), operands, {&place, 1}, caller.options()));
  return out.is_none() ? made : nb::borrow(out);
}

}  // namespace

void bind_activations(nb::module_& module) {
  bind(module, "clamp", "Raises to min, then lowers to max. The bounds may be tensors.",
       "min"_a = nb::none(), "max"_a = nb::none());
  bind(module, "hardtanh", "clamp, but it refuses min_val > max_val.", "min_val"_a = -1,
       "max_val"_a = 1);
  bind(module, "threshold", "value where x <= threshold, and x elsewhere.", "threshold"_a,
       "value"_a);
  bind(module, "relu", "max(x, 0)");
  bind(module, "relu6", "clamp(x, 0, 6)");
  bind(module, "leaky_relu", "x where x > 0, and x * negative_slope elsewhere.",
       "negative_slope"_a = 0.01);
  bind(module, "hardshrink", "0 where |x| <= |lambd|, and x elsewhere.", "lambd"_a = 0.5);
  bind(module, "abs", "|x|. The lowest signed integer stays as it is.");
  bind(module, "hardswish", "x * hardsigmoid(x)");
  bind(module, "hardsigmoid", "clamp(x + 3, 0, 6) / 6");
  bind(module, "silu", "x * sigmoid(x)");
  bind(module, "sigmoid", "1 / (1 + exp(-x))");
  bind(module, "tanh", "The hyperbolic tangent.");
  bind_gelu(module);
  module.def("where", select, "condition"_a, "a"_a, "b"_a, nb::kw_only(), "out"_a = nb::none(),
             "a where the bool condition holds, and b elsewhere. All three broadcast.");
}

}  // namespace lanewise
