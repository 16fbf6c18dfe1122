// The cases of activations and elementary functions, through the calls that users make.
#include <stdexcept>

#include "lanewise/activations.h"
#include "tools/catalogue/jobs.h"

namespace lanewise::verify {
namespace {

bool is_activation(const Call& call) { return call.function <= Function::Tanh; }

/// For a Value, or for an Operand and its options.
template <class X, class... Rest>
auto activate(const Call& call, const X& x, const Rest&... options) {
  const auto a = static_cast<double>(call.a);
  const auto b = static_cast<double>(call.b);
  switch (call.function) {
    case Function::Clamp: return clamp(x, a, b, options...);
    case Function::Hardtanh: return hardtanh(x, a, b, options...);
    case Function::Threshold: return threshold(x, a, b, options...);
    case Function::Relu: return relu(x, options...);
    case Function::Relu6: return relu6(x, options...);
    case Function::LeakyRelu: return leaky_relu(x, a, options...);
    case Function::Hardshrink: return hardshrink(x, a, options...);
    case Function::Abs: return abs(x, options...);
    case Function::Hardswish: return hardswish(x, options...);
    case Function::Hardsigmoid: return hardsigmoid(x, options...);
    case Function::Gelu: return gelu(x, "none", options...);
    case Function::GeluTanh: return gelu(x, "tanh", options...);
    case Function::Silu: return silu(x, options...);
    case Function::Sigmoid: return sigmoid(x, options...);
    case Function::Tanh: return tanh(x, options...);
    default: throw std::logic_error("not an activation");
  }
}

Operation operation_of(const Call& call) {
  if (!is_activation(call)) return traced([=](Value x) { return std::vector{apply(call, x)}; });
  return [=](auto in, auto out) { activate(call, Operand(in[0]), OperandOptions{.out = out[0]}); };
}

void add_function(Catalogue& catalogue, const Call& call, DType type) {
  Sweep sweep = function_sweep(call, type, {});
  if (!catalogue.wants(sweep.name) || !catalogue.can_run(call, type)) return;
  const Operation operation = operation_of(call);
  const bool is_long = type == DType::Float32 && catalogue.is_full();
  if (is_long) sweep.screen = float32_screen(call);
  add_sweeps(catalogue, {sweep}, operation);
  if (!is_long) return;

  constexpr double kScreenedShare = 0.1;
  Job& job = catalogue.jobs.back();
  job.cost *= kScreenedShare;
  job.compile = [=, device = catalogue.selection.device] {
    const std::array x{Tensor::zeros({1}, type, device)};
    operation(x, x);
  };
}

Operand coded(const Tensor& codes, const Quantization& meaning) {
  return {codes, {{meaning.scale, meaning.zero_point, meaning.type}}};
}

void add_quantized(Catalogue& catalogue, DType type) {
  const int middle = type == DType::UInt8 ? 128 : 0;
  const Quantization from{type, 0.055F, middle - 9};
  const Quantization to{type, 0.019F, middle - 40};
  const auto add = [&](const Sweep& sweep, const Operation& operation) {
    if (catalogue.wants(sweep.name)) add_sweeps(catalogue, {sweep}, operation, true);
  };
  for (const Call& call : all_calls()) {
    if (!is_activation(call)) continue;
    add(quantized_function_sweep(call, from, to, {}), [=](auto in, auto out) {
      activate(call, coded(in[0], from), OperandOptions{.out = coded(out[0], to)});
    });
  }
  add(quantize_sweep(to, {}),
      [=](auto in, auto out) { quantize(in[0], to.scale, to.zero_point, type, {.out = out[0]}); });
  add(dequantize_sweep(from, {}),
      [=](auto in, auto out) { dequantize(coded(in[0], from), {.out = out[0]}); });
}

}  // namespace

std::vector<Call> all_calls() {
  std::vector<Call> calls{{Function::Clamp, -0.3, 2.1},
                          {Function::Hardtanh, -1, 1},
                          {Function::Threshold, 0.1, -20},
                          {Function::Relu},
                          {Function::Relu6},
                          {Function::LeakyRelu, 0.01},
                          {Function::Hardshrink, 0.5}};
  while (calls.size() < kFunctionCount) calls.push_back({static_cast<Function>(calls.size())});
  return calls;
}

Value apply(const Call& call, Value x) {
  switch (call.function) {
    case Function::Exp: return exp(x);
    case Function::Expm1: return expm1(x);
    case Function::Log: return log(x);
    case Function::Erf: return erf(x);
    default: return activate(call, x);
  }
}

void add_functions(Catalogue& catalogue) {
  for (const Call& call : all_calls()) {
    for (const DType type : all_dtypes()) {
      if (is_float(type)) add_function(catalogue, call, type);
    }
  }
  add_quantized(catalogue, DType::Int8);
  add_quantized(catalogue, DType::UInt8);
}

}  // namespace lanewise::verify
