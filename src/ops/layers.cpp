// The layers but for the loss: their formulas, their rows of the registry, and their forms for
// tensors. None uses fma, which costs a correction on devices that flush it.
#include "lanewise/layers.h"

#include "lanewise/activations.h"
#include "ops/reals.h"
#include "ops/registry.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

using ops::as_result_for;
using ops::real;

/// x less its row's largest, which keeps exp in range and changes no quotient.
Value below_peak(Value x) { return x - amax(detach(x), kRow); }

template <class Activation>
Value gated(Value gate, Value up, Activation activation) {
  if (up.present()) return activation(real(gate)) * real(up);
  const std::vector<Value> halves = split(real(gate), 2);
  return activation(halves[0]) * halves[1];
}

const ops::Parameter& approximate() { return ops::find("geglu").parameters[2]; }

}  // namespace

Value rms_norm(Value x, Value weight, Value eps, Value offset) {
  Value y = real(x) * rsqrt(mean(real(x) * real(x), kRow) + eps);
  if (weight.present()) y = y * (ops::is_given(offset) ? real(weight) + offset : real(weight));
  return as_result_for(x, y);
}

std::pair<Value, Value> rms_norm(Value x, Value weight, Value eps, Value offset, Value residual) {
  real(x);
  real(residual);
  const Value exact = x + residual;
  const Value sum = cast(exact, exact.dtype());
  return {as_result_for(x, rms_norm(sum, weight, eps, offset)), sum};
}

// A rounded mean is off by as much as a row far from zero varies. So it is only a first guess, and
// the moments are taken about that. The center then comes in last, so that the gradient's sums need
// not wait for it.
Value layer_norm(Value x, Value weight, Value bias, Value eps) {
  const Value share = 1 / cast(sum(ops::ones_like(x), kRow), real(x).dtype());
  const Value shifted = real(x) - sum(detach(real(x)), kRow) * share;
  const Value center = mean(shifted, kRow);
  const Value variance = sum(shifted * shifted, kRow) * share - center * center;
  const Value scale = rsqrt(where(variance < 0, 0, variance) + eps);
  Value y = shifted * scale - center * scale;
  if (weight.present()) y = y * real(weight);
  return as_result_for(x, bias.present() ? y + real(bias) : y);
}

Value softmax(Value x) {
  const Value weights = exp(below_peak(real(x)));
  return as_result_for(x, weights * (1 / sum(weights, kRow)));
}

Value log_softmax(Value x) {
  const Value shifted = below_peak(real(x));
  return as_result_for(x, shifted - log(sum(exp(shifted), kRow)));
}

Value logsumexp(Value x) {
  const Value peak = amax(detach(real(x)), kRow);
  const Value shift = where(isfinite(peak), peak, 0);
  return as_result_for(x, log(sum(exp(real(x) - shift), kRow)) + shift);
}

Value swiglu(Value gate, Value up) {
  return as_result_for(gate, gated(gate, up, [](Value x) { return silu(x); }));
}

Value geglu(Value gate, Value up, std::string_view approximate) {
  return as_result_for(gate, gated(gate, up, [&](Value x) { return gelu(x, approximate); }));
}

Value rope(Value x, Value cos, Value sin, bool interleaved) {
  if (cos.present() && cos.strength() != Value::Strength::Tensor)
    fail<ValueError>("cos has no dimensions, but needs a last axis");
  const std::vector<Value> parts = split(real(x), {cos, -1});
  const std::vector<Value> pair = split(parts[0], 2, interleaved);
  const Value across = concat({-pair[1], pair[0]}, interleaved);
  return as_result_for(x, concat({parts[0] * real(cos) + across * real(sin), parts[1]}));
}

std::vector<ops::Operation> ops::layers() {
  using enum Parameter::Kind;
  const auto unary = formula<1, Value (*)(Value)>;
  const auto optional = [](std::string_view name, Fit fit) {
    return Parameter{.name = name, .kind = Tensor, .fallback = kNoValue, .fit = fit};
  };
  const Parameter x{"x", Tensor};
  const Parameter gate{"gate", Tensor};
  const Parameter up = optional("up", Fit::Any);
  const Parameter weight = optional("weight", Fit::Row);
  return {
      {.name = "rms_norm",
       .doc = "x / sqrt(mean(x^2) + eps) * (weight + offset), over the last axis. With a residual "
              "it norms the rounded x + residual, and gives that sum as a second result.",
       .parameters = {x,
                      weight,
                      {"eps", Scalar, 1e-6},
                      {.name = "offset", .kind = Scalar, .fallback = 0, .drops_zero = true},
                      optional("residual", Fit::Same)},
       .formula = [](auto in, const Choices&) -> std::vector<Value> {
         in[4].node();
         if (!in[2].present()) return {rms_norm(in[0], in[1], in[3], in[4])};
         const auto [y, sum] = rms_norm(in[0], in[1], in[3], in[4], in[2]);
         return {y, sum};
       },
       .results = kSomeResults,
       .positional = 3},
      {"layer_norm",
       "(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis.",
       {x, weight, optional("bias", Fit::Row), {"eps", Scalar, 1e-5}},
       formula<4, Value (*)(Value, Value, Value, Value)>(layer_norm)},
      {"softmax", "exp(x) / sum(exp(x)), over the last axis.", {x}, unary(softmax)},
      {"log_softmax", "x - logsumexp(x), over the last axis.", {x}, unary(log_softmax)},
      {"logsumexp",
       "log(sum(exp(x))), over the last axis, which stays with size 1.",
       {x},
       unary(logsumexp)},
      {"swiglu",
       "silu(gate) * up. Without up, the two are the halves of gate's last axis.",
       {gate, up},
       formula<2, Value (*)(Value, Value)>(swiglu)},
      {"geglu",
       "gelu(gate) * up. Without up, the two are the halves of gate's last axis.",
       {gate, up, {"approximate", Word, "tanh", {}, {"none", "tanh"}}},
       [](auto in, const Choices& choices) {
         return std::vector{geglu(in[0], in[1], approximate().words[choices[0]])};
       }},
      {.name = "rope",
       .doc = "Rotary embedding. The tables are as wide as the part of the last axis that turns.",
       .parameters = {x,
                      {.name = "cos", .kind = Tensor, .fit = Fit::Table},
                      {.name = "sin", .kind = Tensor, .fit = Fit::Table},
                      {"interleaved", Flag, false}},
       .formula =
           [](auto in, const Choices& choices) {
             return std::vector{rope(in[0], in[1], in[2], choices[0] != 0)};
           },
       .positional = 3},
  };
}

Results rms_norm(Tensors x, Tensors weight, const Argument& eps, const RmsNormOptions& own,
                 const Options& options) {
  static const Kernel& run = detail::built_in_kernel("rms_norm");
  const Argument arguments[] = {x, weight, own.residual, eps, ops::without_zero(own.offset)};
  const Tensors out[] = {options.out, own.sum};
  return run(arguments, std::span(out).first(own.residual || own.sum ? 2 : 1), options);
}

Results layer_norm(Tensors x, Tensors weight, Tensors bias, const Argument& eps,
                   const Options& options) {
  static const Kernel& run = detail::built_in_kernel("layer_norm");
  return run({x, weight, bias, eps}, options);
}

LANEWISE_ON_X(softmax)
LANEWISE_ON_X(log_softmax)
LANEWISE_ON_X(logsumexp)

Results swiglu(Tensors gate, Tensors up, const Options& options) {
  static const Kernel& run = detail::built_in_kernel("swiglu");
  return run({gate, up}, options);
}

Results geglu(Tensors gate, Tensors up, std::string_view word, const Options& options) {
  static const ops::Entry& entry = ops::find("geglu");
  return entry.with({entry.parameters[2].choice_of(word, "geglu")}).kernel()({gate, up}, options);
}

Results rope(Tensors x, Tensors cos, Tensors sin, bool interleaved, const Options& options) {
  static const ops::Entry& entry = ops::find("rope");
  return entry.with({interleaved ? 1 : 0}).kernel()({x, cos, sin}, options);
}

}  // namespace lanewise
