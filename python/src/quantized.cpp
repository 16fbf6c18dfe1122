// lanewise.Quantized, quantize and dequantize.
#include <nanobind/stl/string_view.h>

#include <array>

#include "blocks.h"
#include "core/text.h"
#include "module.h"
#include "naming.h"
#include "operands.h"
#include "tracing.h"

namespace lanewise {
namespace {

using namespace nb::literals;
using Wait = Quantization::Wait;

/// Also gives the stream of a tensor's library.
Quantization::Parameter to_parameter(nb::handle object, Stream& stream) {
  if (const std::optional<Scalar> number = to_scalar(object)) {
    if (number->form != Scalar::Form::Number) throw TypeError("must be a number or a tensor");
    if (number->dtype == DType::Float64) return std::bit_cast<double>(number->bits);
    if (number->dtype == DType::UInt64) return number->bits;
    return static_cast<int64_t>(number->bits);
  }
  Caller caller;
  const View view = caller.tensors(std::array{nb::borrow(object)})[0];
  stream = caller.stream(view.device, stream);
  // An alias holds on to the memory, even if the caller's tensor is given other data.
  return to_tensor(nb::hasattr(object, "detach") ? object.attr("detach")() : nb::borrow(object));
}

Quantization to_quantization(nb::handle beside, nb::handle scale, nb::handle zero_point,
                             DType dtype, std::string_view operation, const std::string& place,
                             Wait wait) {
  std::array objects{nb::borrow(beside), nb::borrow(scale), nb::borrow(zero_point)};
  unwrap_host_scalars(objects);
  Stream stream;
  auto first =
      naming([&] { return to_parameter(objects[1], stream); }, operation, ": scale", place, " ");
  auto second = naming([&] { return to_parameter(objects[2], stream); }, operation, ": zero_point",
                       place, " ");
  const std::string who = place.empty() ? text(operation) : text(operation, " of x", place);
  return {std::move(first), std::move(second), dtype, stream, who, wait};
}

PythonQuantized make_quantized(const nb::object& codes, const nb::object& scale,
                               const nb::object& zero_point) {
  if (nb::isinstance<Value>(codes)) return {codes, scale, zero_point, {}};
  const Tensor tensor = naming([&] { return to_tensor(codes); }, "Quantized: codes ");
  const Quantized checked(tensor, to_quantization(codes, scale, zero_point, tensor.dtype(),
                                                  "Quantized", "", Wait::Yes));
  return {codes, scale, zero_point, checked.quantization()};
}

nb::object entry(nb::handle object, size_t index) {
  return is_sequence(object) ? nb::object(object[index]) : nb::borrow(object);
}

/// One for all of x, or one for each of its tensors if the scale or the zero point is a list.
std::vector<Quantization> quantizations_for(nb::handle x, nb::handle scale, nb::handle zero_point,
                                            DType dtype) {
  if (!is_sequence(x) || !(is_sequence(scale) || is_sequence(zero_point))) {
    return {to_quantization(x, scale, zero_point, dtype, "quantize", "", Wait::No)};
  }
  for (const auto& [list, name] : {std::pair(scale, "scale"), {zero_point, "zero_point"}}) {
    if (is_sequence(list) && nb::len(list) != nb::len(x)) {
      throw ValueError(text("quantize: ", name, " has ", nb::len(list), " entries, but x has ",
                            nb::len(x), " tensors"));
    }
  }
  std::vector<Quantization> all;
  for (size_t i = 0; i < nb::len(x); ++i) {
    all.push_back(to_quantization(entry(x, i), entry(scale, i), entry(zero_point, i), dtype,
                                  "quantize", text("[", i, "]"), Wait::No));
  }
  return all;
}

nb::object quantize_objects(nb::handle x, nb::handle scale, nb::handle zero_point, nb::handle type,
                            nb::handle out) {
  const DType dtype = naming([&] { return to_dtype(type); }, "quantize: ");
  if (is_traced(std::array{x, scale, zero_point})) {
    refuse_out("quantize", out);
    const Value codes = quantize(to_value(x), to_value(scale), to_value(zero_point), dtype);
    return nb::cast(make_quantized(nb::cast(codes), nb::borrow(scale), nb::borrow(zero_point)));
  }
  Caller caller;
  const OperandResults results = quantize(
      caller.tensors(x), quantizations_for(x, scale, zero_point, dtype), caller.options(out));
  const nb::object codes = caller.finish(results);
  const auto wrap = [&](size_t i) {
    const std::vector<Quantization>& all = results.quantizations();
    return nb::cast(PythonQuantized{entry(codes, i), entry(scale, i), entry(zero_point, i),
                                    all[all.size() == 1 ? 0 : i]});
  };
  if (!is_sequence(codes)) return wrap(0);
  nb::list list;
  for (size_t i = 0; i < nb::len(codes); ++i) list.append(wrap(i));
  return list;
}

nb::object dequantize_object(nb::handle x, nb::handle out) {
  if (has_blocks(x)) return dequantize_blocks(x, out);
  if (const PythonQuantized* traced = as_quantized(x); traced && !traced->quantization) {
    refuse_out("dequantize", out);
    return nb::cast(
        dequantize(to_value(traced->codes), to_value(traced->scale), to_value(traced->zero_point)));
  }
  if (nb::isinstance<Value>(x)) {
    throw TypeError("dequantize: x is a plain value; a kernel dequantizes its inputs on load");
  }
  static const Definition names{"dequantize", {"x"}, {}, {}};
  Caller caller;
  const Operand operand = lend_quantized(caller, x, names, 0).value_or(caller.tensors(x));
  return caller.finish(dequantize(operand, caller.options(out)));
}

}  // namespace

void bind_quantized(nb::module_& module) {
  bind_blocks(module);
  nb::class_<PythonQuantized>(module, "Quantized", nb::is_final(),
                              "int8 or uint8 codes that stand for (codes - zero_point) * scale.")
      .def(
          "__init__",
          [](PythonQuantized* self, const nb::object& codes, const nb::object& scale,
             const nb::object& zero_point) {
            new (self) PythonQuantized(make_quantized(codes, scale, zero_point));
          },
          "codes"_a, "scale"_a, "zero_point"_a)
      .def_ro("codes", &PythonQuantized::codes)
      .def_ro("scale", &PythonQuantized::scale)
      .def_ro("zero_point", &PythonQuantized::zero_point)
      .def("__reduce__",
           [](const PythonQuantized& self) {
             return nb::make_tuple(nb::type<PythonQuantized>(),
                                   nb::make_tuple(self.codes, self.scale, self.zero_point));
           })
      .def("__repr__", [](const PythonQuantized& self) {
        return nb::str("Quantized(codes={!r}, scale={!r}, zero_point={!r})")
            .format(self.codes, self.scale, self.zero_point);
      });

  module.def("quantize", quantize_objects, "x"_a, "scale"_a, "zero_point"_a, "dtype"_a,
             nb::kw_only(), "out"_a = nb::none(),
             "round(x / scale) + zero_point, clamped to int8 or uint8. `out` takes the codes.");
  module.def("dequantize", dequantize_object, "x"_a, nb::kw_only(), "out"_a = nb::none(),
             "What a Quantized or a Blocks stands for, in float32.");
}

}  // namespace lanewise
