#include <tuple>

#include "lanewise/optim.h"
#include "ops/checks.h"

namespace lanewise {
namespace {

/// 1 - beta^step, which keeps its digits in float32 although beta is close to 1.
Value bias_correction(Value beta, Value step) { return -expm1(step * log(beta)); }

// There is no fma here: some devices flush subnormals in it alone, and an idle moment gets there.
auto adam(Value param, Value grad, Value mean, Value square, Value largest_square, Value step,
          Value lr, Value beta1, Value beta2, Value eps, Value weight_decay, Value decoupled,
          Value maximize) {
  for (const Value& state : {mean, square, step}) expect_trainable(state);
  for (const Value& number : {lr, eps, weight_decay}) require_not_negative(number);
  for (const Value& beta : {beta1, beta2}) require_decay_rate(beta);

  grad = promote(maximize ? -grad : grad, param);
  if (decoupled) {
    param = param * (1 - lr * weight_decay);
  } else {
    grad = where(weight_decay != 0, grad + param * weight_decay, grad);
  }
  step = step + 1;
  mean = mean * beta1 + grad * (1 - beta1);
  square = square * beta2 + grad * (1 - beta2) * grad;
  if (largest_square.present()) largest_square = max(largest_square, square);

  const Value steps = promote(step, param);
  const Value spread = sqrt(largest_square.present() ? largest_square : square) *
                           rsqrt(bias_correction(beta2, steps)) +
                       eps;
  param = mean / spread * (-lr / bias_correction(beta1, steps)) + param;
  return std::tuple(param, mean, square, largest_square, step);
}

Rule rule_named(const char* name) {
  return {kernel(name, {"params", "grads", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
                 {"step", "lr", "beta1", "beta2", "eps", "weight_decay", "decoupled_weight_decay",
                  "maximize"},
                 adam),
          1};
}

}  // namespace

const Rule& adam_rule() {
  static const Rule rule = rule_named("adam");
  return rule;
}

const Rule& adamw_rule() {
  static const Rule rule = rule_named("adamw");
  return rule;
}

Adam::Adam(std::vector<Tensor> params, const AdamOptions& options, bool decoupled)
    : Optimizer(decoupled ? adamw_rule() : adam_rule(), std::move(params),
                {options.amsgrad ? "" : "max_exp_avg_sq"}),
      options(options),
      decoupled_(decoupled) {}

std::vector<Argument> Adam::hyperparameters() const {
  return {options.lr,
          options.beta1,
          options.beta2,
          options.eps,
          options.weight_decay.value_or(decoupled_ ? 0.01 : 0),
          decoupled_,
          options.maximize};
}

}  // namespace lanewise
