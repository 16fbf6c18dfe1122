// Adam and its relatives.
#include "optim/rules.h"

namespace lanewise {
namespace {

/// 1 - beta^step, which keeps its digits in float32 although beta is close to 1.
Value bias_correction(Value beta, Value step) { return -expm1(step * log(beta)); }

/// Weight decay, on the parameter if it is decoupled, and otherwise on the gradient.
void decay(Value& param, Value& grad, Value lr, Value weight_decay, Value decoupled) {
  if (decoupled) {
    param = param * (1 - lr * weight_decay);
  } else {
    grad = penalized(grad, param, weight_decay);
  }
}

auto adam(Value param, Value grad, Value mean, Value square, Value largest_square, Value step,
          Value lr, Value beta1, Value beta2, Value eps, Value weight_decay, Value decoupled,
          Value maximize, Value corrects) {
  expect_state({mean, square, largest_square, step});
  require_not_negative({lr, eps, weight_decay});
  require_decay_rates({beta1, beta2});

  grad = descent(grad, param, maximize);
  decay(param, grad, lr, weight_decay, decoupled);
  step = step + 1;
  mean = average(mean, grad, beta1);
  square = average_square(square, grad, beta2);
  if (largest_square.present()) largest_square = max(largest_square, square);

  Value spread = sqrt(largest_square.present() ? largest_square : square);
  if (corrects) {
    spread = spread * rsqrt(bias_correction(beta2, promote(step, param)));
    lr = lr / bias_correction(beta1, promote(step, param));
  }
  return std::tuple(param - mean / (spread + eps) * lr, mean, square, largest_square, step);
}

auto adamax(Value param, Value grad, Value mean, Value largest, Value step, Value lr, Value beta1,
            Value beta2, Value eps, Value weight_decay, Value maximize) {
  expect_state({mean, largest, step});
  require_not_negative({lr, eps, weight_decay});
  require_decay_rates({beta1, beta2});

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  mean = average(mean, grad, beta1);
  largest = max(largest * beta2, abs(grad) + eps);
  const Value rate = lr / bias_correction(beta1, promote(step + 1, param));
  return std::tuple(param - mean / largest * rate, mean, largest, step + 1);
}

auto nadam(Value param, Value grad, Value mean, Value square, Value step, Value mu_product,
           Value lr, Value beta1, Value beta2, Value eps, Value weight_decay, Value momentum_decay,
           Value decoupled, Value maximize) {
  expect_state({mean, square, step, mu_product});
  require_not_negative({lr, eps, weight_decay, momentum_decay});
  require_decay_rates({beta1, beta2});

  grad = descent(grad, param, maximize);
  decay(param, grad, lr, weight_decay, decoupled);
  mean = average(mean, grad, beta1);
  square = average_square(square, grad, beta2);

  const Value steps = promote(step + 1, param);
  const auto mu_at = [&](Value t) { return beta1 * (1 - 0.5 * power(0.96, t * momentum_decay)); };
  const Value mu = mu_at(steps);
  const Value next_mu = mu_at(steps + 1);
  mu_product = mu_product * cast(mu, mu_product.dtype());
  const Value ahead = grad * (lr * (1 - mu) / (1 - promote(mu_product, param))) +
                      mean * (lr * next_mu / (1 - mu_product * next_mu));
  const Value spread = sqrt(square) * rsqrt(bias_correction(beta2, steps)) + eps;
  return std::tuple(param - ahead / spread, mean, square, step + 1, mu_product);
}

/// coth(y) - 1 / y, for y up to 1/2, by its continued fraction.
Value langevin(Value y) {
  Value rest = 17;
  for (int odd = 15; odd >= 3; odd -= 2) rest = odd + y * y / rest;
  return y / rest;
}

/// RAdam's rho: `limit - 2 t beta^t / (1 - beta^t)`. Early on that difference cancels enough
/// digits of a float32 to change the step at which rho passes 5, so there it is rearranged.
Value average_length(Value limit, Value beta, Value t) {
  const Value half_rate = -0.5 * log(beta);
  return where(half_rate * t < 0.5, langevin(half_rate) + t * (1 - langevin(half_rate * t)),
               limit - 2 * t * power(beta, t) / bias_correction(beta, t));
}

auto radam(Value param, Value grad, Value mean, Value square, Value step, Value lr, Value beta1,
           Value beta2, Value eps, Value weight_decay, Value decoupled, Value maximize) {
  expect_state({mean, square, step});
  require_not_negative({lr, eps, weight_decay});
  require_decay_rates({beta1, beta2});

  grad = descent(grad, param, maximize);
  decay(param, grad, lr, weight_decay, decoupled);
  mean = average(mean, grad, beta1);
  square = average_square(square, grad, beta2);

  const Value steps = promote(step + 1, param);
  const Value limit = 2 / (1 - beta2) - 1;
  const Value rho = average_length(limit, beta2, steps);
  const Value rectifier = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) *
                               bias_correction(beta2, steps));
  const Value update = where(rho > 5, mean / (sqrt(square) + eps) * rectifier, mean);
  return std::tuple(param - update * (lr / bias_correction(beta1, steps)), mean, square, step + 1);
}

Value lamb_update(Value param, Value mean, Value square, Value step, Value beta1, Value beta2,
                  Value eps, Value weight_decay, Value corrects) {
  Value spread = sqrt(promote(square, param));
  if (corrects) {
    mean = mean * (1 / bias_correction(beta1, promote(step, param)));
    spread = spread * rsqrt(bias_correction(beta2, promote(step, param)));
  }
  return mean / (spread + eps) + param * weight_decay;
}

auto lamb(Value param, Value grad, Value mean, Value square, Value step, Value lr, Value beta1,
          Value beta2, Value eps, Value weight_decay, Value corrects, Value /*adapt*/,
          Value maximize) {
  expect_state({mean, square, step});
  require_not_negative({lr, eps, weight_decay});
  require_decay_rates({beta1, beta2});

  grad = descent(grad, param, maximize);
  mean = average(mean, grad, beta1);
  square = average_square(square, grad, beta2);
  return std::tuple(
      param, mean, square, step + 1, param,
      lamb_update(param, mean, square, step + 1, beta1, beta2, eps, weight_decay, corrects));
}

Value finish_lamb(Value param, Value /*grad*/, Value mean, Value square, Value step, Value lr,
                  Value beta1, Value beta2, Value eps, Value weight_decay, Value corrects,
                  Value adapt, Value /*maximize*/, Value param_norm, Value update_norm) {
  const Value trust =
      where(adapt & (param_norm > 0) & (update_norm > 0), param_norm / update_norm, 1);
  return param - lamb_update(param, mean, square, step, beta1, beta2, eps, weight_decay, corrects) *
                     (lr * trust);
}

Rule::State first_moment() { return {"exp_avg", Kind::Average}; }
Rule::State second_moment() { return {"exp_avg_sq", Kind::AverageOfSquares}; }
Rule::State largest_second_moment() {
  return {.name = "max_exp_avg_sq", .kind = Kind::AverageOfSquares, .needs = {"amsgrad"}};
}

Rule adam_named(const char* name) {
  return make_rule(
      name, {first_moment(), second_moment(), largest_second_moment()}, {step_count()},
      {"lr", "beta1", "beta2", "eps", "weight_decay", "decoupled_weight_decay", "maximize"},
      spread<13>([](auto... arguments) { return adam(arguments..., true); }));
}

Rule lamb_rule() {
  Rule rule = make_rule(
      "lamb", {first_moment(), second_moment()}, {step_count()},
      {"lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction", "adapt", "maximize"},
      body_of(lamb));
  rule.norms = 2;
  rule.finish = body_of(finish_lamb);
  return rule;
}

}  // namespace

const Rule& adam_rule() {
  static const Rule rule = adam_named("adam");
  return rule;
}

const Rule& adamw_rule() {
  static const Rule rule = adam_named("adamw");
  return rule;
}

Recipe AdamOptions::recipe(bool decoupled) const {
  return recipe_with(
      decoupled ? adamw_rule() : adam_rule(),
      {lr, beta1, beta2, eps, weight_decay.value_or(decoupled ? 0.01 : 0), decoupled, maximize},
      {"amsgrad", amsgrad});
}

Adam::Adam(std::vector<Tensor> params, const AdamOptions& options, const Precision& precision,
           bool decoupled)
    : Optimizer(*options.recipe(decoupled).rule, std::move(params), options.recipe(decoupled).state,
                precision),
      options(options),
      decoupled_(decoupled) {}

std::vector<Argument> Adam::hyperparameters() const {
  return options.recipe(decoupled_).hyperparameters;
}

Recipe FusedAdamOptions::recipe() const {
  static const Rule rule = make_rule(
      "fused_adam", {first_moment(), second_moment(), largest_second_moment()}, {step_count()},
      {"lr", "beta1", "beta2", "eps", "weight_decay", "adam_w_mode", "maximize", "bias_correction"},
      body_of(adam));
  return recipe_with(rule,
                     {lr, beta1, beta2, eps, weight_decay, adam_w_mode, maximize, bias_correction},
                     {"amsgrad", amsgrad});
}

Recipe AdamaxOptions::recipe() const {
  static const Rule rule =
      make_rule("adamax", {first_moment(), {"exp_inf", Kind::Other}}, {step_count()},
                {"lr", "beta1", "beta2", "eps", "weight_decay", "maximize"}, body_of(adamax));
  return {&rule, {lr, beta1, beta2, eps, weight_decay, maximize}};
}

Recipe NAdamOptions::recipe() const {
  static const Rule rule = make_rule("nadam", {first_moment(), second_moment()},
                                     {step_count(), {"mu_product", Kind::Other, 1.0}},
                                     {"lr", "beta1", "beta2", "eps", "weight_decay",
                                      "momentum_decay", "decoupled_weight_decay", "maximize"},
                                     body_of(nadam));
  return {&rule,
          {lr, beta1, beta2, eps, weight_decay, momentum_decay, decoupled_weight_decay, maximize}};
}

Recipe RAdamOptions::recipe() const {
  static const Rule rule = make_rule(
      "radam", {first_moment(), second_moment()}, {step_count()},
      {"lr", "beta1", "beta2", "eps", "weight_decay", "decoupled_weight_decay", "maximize"},
      body_of(radam));
  return {&rule, {lr, beta1, beta2, eps, weight_decay, decoupled_weight_decay, maximize}};
}

Recipe LAMBOptions::recipe() const {
  static const Rule rule = lamb_rule();
  return {&rule, {lr, beta1, beta2, eps, weight_decay, bias_correction, adapt, maximize}};
}

}  // namespace lanewise
