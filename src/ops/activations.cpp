// The activations on tensors: their table, and the functions that look it up.
#include "lanewise/activations.h"

#include <algorithm>

#include "core/text.h"
#include "ops/activation.h"

namespace lanewise {
namespace {

using Unary = Value (*)(Value);
using Binary = Value (*)(Value, Value);
using Ternary = Value (*)(Value, Value, Value);

Activation plain(const char* name, Unary function, std::optional<Activation::Range> range = {}) {
  return {name, {name, {"x"}, {}, spread<1>(function)}, range};
}

Activation with_scalar(const char* name, Binary function, const char* scalar) {
  return {name, {name, {"x"}, {scalar}, spread<2>(function)}};
}

Activation with_scalars(const char* name, Ternary function, const char* first, const char* second) {
  return {name, {name, {"x"}, {first, second}, spread<3>(function)}};
}

}  // namespace

std::span<const Activation> activations() {
  static const std::vector<Activation> table{
      {"clamp", {"clamp", {"x", "min", "max"}, {}, spread<3, Ternary>(clamp)}},
      with_scalars("hardtanh", hardtanh, "min_val", "max_val"),
      with_scalars("threshold", threshold, "threshold", "value"),
      plain("relu", relu),
      plain("relu6", relu6),
      with_scalar("leaky_relu", leaky_relu, "negative_slope"),
      with_scalar("hardshrink", hardshrink, "lambd"),
      plain("abs", abs),
      plain("hardswish", hardswish),
      plain("hardsigmoid", hardsigmoid),
      plain("gelu", [](Value x) { return gelu(x); }),
      {"gelu_tanh", {"gelu", {"x"}, {}, spread<1>([](Value x) { return gelu(x, "tanh"); })}},
      plain("silu", silu),
      plain("sigmoid", sigmoid, Activation::Range{0, 1}),
      plain("tanh", tanh, Activation::Range{-1, 1}),
  };
  return table;
}

const Activation& activation(std::string_view name) {
  const auto found = std::ranges::find(activations(), name, &Activation::name);
  if (found == activations().end()) throw ValueError(text("no activation is called ", name));
  return *found;
}

const Activation& gelu_activation(std::string_view approximate) {
  return activation(is_tanh_approximation(approximate) ? "gelu_tanh" : "gelu");
}

OperandResults clamp(const Operand& x, const Argument& min, const Argument& max,
                     const OperandOptions& options) {
  return activation("clamp")({x, min, max}, options);
}
void clamp_(const Operand& x, const Argument& min, const Argument& max, const Options& options) {
  activation("clamp").in_place({x, min, max}, options);
}

OperandResults hardtanh(const Operand& x, const Argument& min_val, const Argument& max_val,
                        const OperandOptions& options) {
  return activation("hardtanh")({x, min_val, max_val}, options);
}
void hardtanh_(const Operand& x, const Argument& min_val, const Argument& max_val,
               const Options& options) {
  activation("hardtanh").in_place({x, min_val, max_val}, options);
}

OperandResults threshold(const Operand& x, const Argument& threshold, const Argument& value,
                         const OperandOptions& options) {
  return activation("threshold")({x, threshold, value}, options);
}
void threshold_(const Operand& x, const Argument& threshold, const Argument& value,
                const Options& options) {
  activation("threshold").in_place({x, threshold, value}, options);
}

OperandResults relu(const Operand& x, const OperandOptions& options) {
  return activation("relu")({x}, options);
}
void relu_(const Operand& x, const Options& options) { activation("relu").in_place({x}, options); }

OperandResults relu6(const Operand& x, const OperandOptions& options) {
  return activation("relu6")({x}, options);
}
void relu6_(const Operand& x, const Options& options) {
  activation("relu6").in_place({x}, options);
}

OperandResults leaky_relu(const Operand& x, const Argument& negative_slope,
                          const OperandOptions& options) {
  return activation("leaky_relu")({x, negative_slope}, options);
}
void leaky_relu_(const Operand& x, const Argument& negative_slope, const Options& options) {
  activation("leaky_relu").in_place({x, negative_slope}, options);
}

OperandResults hardshrink(const Operand& x, const Argument& lambd, const OperandOptions& options) {
  return activation("hardshrink")({x, lambd}, options);
}
void hardshrink_(const Operand& x, const Argument& lambd, const Options& options) {
  activation("hardshrink").in_place({x, lambd}, options);
}

OperandResults abs(const Operand& x, const OperandOptions& options) {
  return activation("abs")({x}, options);
}
void abs_(const Operand& x, const Options& options) { activation("abs").in_place({x}, options); }

OperandResults hardswish(const Operand& x, const OperandOptions& options) {
  return activation("hardswish")({x}, options);
}
void hardswish_(const Operand& x, const Options& options) {
  activation("hardswish").in_place({x}, options);
}

OperandResults hardsigmoid(const Operand& x, const OperandOptions& options) {
  return activation("hardsigmoid")({x}, options);
}
void hardsigmoid_(const Operand& x, const Options& options) {
  activation("hardsigmoid").in_place({x}, options);
}

OperandResults gelu(const Operand& x, std::string_view approximate, const OperandOptions& options) {
  return gelu_activation(approximate)({x}, options);
}
void gelu_(const Operand& x, std::string_view approximate, const Options& options) {
  gelu_activation(approximate).in_place({x}, options);
}

OperandResults silu(const Operand& x, const OperandOptions& options) {
  return activation("silu")({x}, options);
}
void silu_(const Operand& x, const Options& options) { activation("silu").in_place({x}, options); }

OperandResults sigmoid(const Operand& x, const OperandOptions& options) {
  return activation("sigmoid")({x}, options);
}
void sigmoid_(const Operand& x, const Options& options) {
  activation("sigmoid").in_place({x}, options);
}

OperandResults tanh(const Operand& x, const OperandOptions& options) {
  return activation("tanh")({x}, options);
}
void tanh_(const Operand& x, const Options& options) { activation("tanh").in_place({x}, options); }

}  // namespace lanewise
