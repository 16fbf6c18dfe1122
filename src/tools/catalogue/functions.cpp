// The cases of activations and elementary functions, through the kernels that users' calls run.
#include "ops/registry.h"
#include "tools/catalogue/jobs.h"

namespace lanewise::verify {
namespace {

/// The verifier's names are the registry's, but for gelu's second form.
const ops::Entry& entry_of(const Call& call) {
  return ops::find(call.function == Function::GeluTanh ? "gelu" : name(call.function));
}

const ops::Variant& variant_of(const Call& call) {
  return entry_of(call).with({call.function == Function::GeluTanh ? 1 : 0});
}

/// `x`, a Value or an Operand, and as many of the call's scalars as its operation takes.
template <class X>
std::vector<X> operands_of(const Call& call, const X& x) {
  std::vector<X> all{x, static_cast<double>(call.a), static_cast<double>(call.b)};
  all.resize(variant_of(call).places().size());
  return all;
}

void run_call(const Call& call, const Operand& x, const Operand& out) {
  variant_of(call).run(operands_of(call, x), {.out = out});
}

void add_function(Catalogue& catalogue, const Call& call, DType type) {
  Sweep sweep = function_sweep(call, type, {});
  if (!catalogue.wants(sweep.name) || !catalogue.can_run(call, type)) return;
  const Operation operation = [=](auto in, auto out) { run_call(call, in[0], out[0]); };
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
    if (entry_of(call).codes != ops::Codes::Kept) continue;
    add(quantized_function_sweep(call, from, to, {}),
        [=](auto in, auto out) { run_call(call, coded(in[0], from), coded(out[0], to)); });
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

Value apply(const Call& call, Value x) { return variant_of(call).trace(operands_of(call, x))[0]; }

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
