// The cases of activations and elementary functions, through the kernels that users' calls run.
#include "tools/verify/functions.h"
#include "core/nibbles.h"
#include "math/format.h"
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

/// `x`, a Value or an Operand, and `y` or as many of the call's scalars as its operation takes.
template <class X>
std::vector<X> operands_of(const Call& call, const X& x, const X& y) {
  if (is_binary(call.function)) return {x, y};
  std::vector<X> all{x, static_cast<double>(call.a), static_cast<double>(call.b)};
  all.resize(variant_of(call).places().size());
  return all;
}

void run_call(const Call& call, const Operand& x, const Operand& y, const Operand& out) {
  variant_of(call).run(operands_of(call, x, y), {.out = out});
}

Operation operation_of(const Call& call) {
  return [=](auto in, auto out) { run_call(call, in.front(), in.back(), out[0]); };
}

/// Most pairs of floats overflow or vanish. These span the range of results, with the bases whose
/// logarithm is hardest and with the others.
void add_hard_powers(Catalogue& catalogue, DType type) {
  const Call call{Function::Pow};
  const auto add = [&](const char* label, Range x, Range exponent) {
    Sweep sweep = function_sweep(call, type, {});
    sweep.name += label;
    sweep.operands = {x, exponent};
    if (catalogue.wants(sweep.name)) add_sweeps(catalogue, {sweep}, operation_of(call));
  };
  const Real reach = type == DType::Float64 ? 1024 : 128;
  if (!catalogue.can_run(call, type)) return;
  add("/near_one", {type, 0.7, 1.42}, {type, reach, 2.4 * reach});
  add("/any_base", {type, 0}, {type, -1.25, -0.25});
}

void add_function(Catalogue& catalogue, const Call& call, DType type) {
  Sweep sweep = function_sweep(call, type, {});
  if (!catalogue.wants(sweep.name) || !catalogue.can_run(call, type)) return;
  const Operation operation = operation_of(call);
  const bool is_long = type == DType::Float32 && catalogue.is_full() && !is_binary(call.function);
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
        [=](auto in, auto out) { run_call(call, coded(in[0], from), {}, coded(out[0], to)); });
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
  // A beta that is no power of two makes a product that rounds.
  for (const Call& call : {Call{Function::Softplus, 1.7, 20}, Call{Function::Elu, 1.67},
                           Call{Function::NanToNum, 0.5, 7}}) {
    calls[static_cast<size_t>(call.function)] = call;
  }
  return calls;
}

Value apply(const Call& call, Value x, Value y) {
  return variant_of(call).trace(operands_of(call, x, y))[0];
}

void add_functions(Catalogue& catalogue) {
  for (const Call& call : all_calls()) {
    for (const DType type : all_dtypes()) {
      // These two hold a block's scale and codes, and nobody computes in them.
      if (is_float(type) && !is_exponent_only(type) && !is_nibble(type))
        add_function(catalogue, call, type);
    }
  }
  add_hard_powers(catalogue, DType::Float32);
  add_hard_powers(catalogue, DType::Float64);
  add_quantized(catalogue, DType::Int8);
  add_quantized(catalogue, DType::UInt8);
}

}  // namespace lanewise::verify
