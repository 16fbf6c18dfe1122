// The optimizers without Adam's pair of moments.
#include "optim/rules.h"

namespace lanewise {
namespace {

/// `started` is needed only with dampening, which spares a buffer's first gradient.
auto sgd(Value param, Value grad, Value buffer, Value started, Value lr, Value momentum,
         Value dampening, Value weight_decay, Value nesterov, Value maximize) {
  expect_state({buffer, started});
  require_not_negative({lr, momentum, weight_decay});
  require(isfinite(dampening), dampening, "must be finite");

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  if (buffer.present()) {
    const Value weight = promote(1 - dampening, param);
    buffer =
        buffer * momentum + grad * (started.present() ? where(started != 0, weight, 1) : weight);
    grad = nesterov ? grad + buffer * momentum : buffer;
  } else {
    require(momentum == 0, momentum, "must be 0 without a momentum_buffer");
  }
  return std::tuple(param - grad * lr, buffer, 1.0);
}

auto asgd(Value param, Value grad, Value mean, Value step, Value eta, Value mu, Value lr,
          Value lambd, Value alpha, Value t0, Value weight_decay, Value maximize) {
  expect_state({mean, step, eta, mu});
  require_not_negative({lr, weight_decay});

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  param = param * (1 - lambd * promote(eta, param)) - grad * eta;
  mean = where(mu == 1, param, mean + (param - mean) * mu);
  const Value steps = promote(step + 1, param);
  return std::tuple(param, mean, step + 1, lr / power(1 + lambd * lr * steps, alpha),
                    1 / max(steps - t0, 1));
}

auto adagrad(Value param, Value grad, Value sum, Value step, Value lr, Value lr_decay,
             Value weight_decay, Value eps, Value maximize) {
  expect_state({sum, step});
  require_not_negative({lr, lr_decay, weight_decay, eps});

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  sum = sum + grad * grad;
  const Value rate = lr / (1 + promote(step, param) * lr_decay);
  return std::tuple(param - grad / (sqrt(sum) + eps) * rate, sum, step + 1);
}

auto rmsprop(Value param, Value grad, Value square, Value buffer, Value mean, Value step, Value lr,
             Value alpha, Value eps, Value weight_decay, Value momentum, Value maximize) {
  expect_state({square, buffer, mean, step});
  require_not_negative({lr, alpha, eps, weight_decay, momentum});

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  square = average_square(square, grad, alpha);
  if (mean.present()) mean = average(mean, grad, alpha);
  Value update = grad / (sqrt(mean.present() ? square - mean * mean : square) + eps);
  if (buffer.present()) {
    update = buffer = buffer * momentum + update;
  } else {
    require(momentum == 0, momentum, "must be 0 without a momentum_buffer");
  }
  return std::tuple(param - update * lr, square, buffer, mean, step + 1);
}

auto adadelta(Value param, Value grad, Value square, Value delta_square, Value step, Value lr,
              Value rho, Value eps, Value weight_decay, Value maximize) {
  expect_state({square, delta_square, step});
  require_not_negative({lr, eps, weight_decay});
  require((rho >= 0) & (rho <= 1), rho, "must be in [0, 1]");

  grad = penalized(descent(grad, param, maximize), param, weight_decay);
  square = average_square(square, grad, rho);
  const Value delta = sqrt(delta_square + eps) / sqrt(square + eps) * grad;
  return std::tuple(param - delta * lr, square, average_square(delta_square, delta, rho), step + 1);
}

auto rprop(Value param, Value grad, Value previous, Value size, Value step, Value eta_minus,
           Value eta_plus, Value size_min, Value size_max, Value maximize) {
  expect_state({previous, size, step});
  require((eta_minus > 0) & (eta_minus < 1), eta_minus, "must be in (0, 1)");
  require(eta_plus > 1, eta_plus, "must be above 1");

  grad = descent(grad, param, maximize);
  const Value trend = grad * previous;
  size = where(trend > 0, size * eta_plus, where(trend < 0, size * eta_minus, size));
  size = where(size < size_min, size_min, size);
  size = where(size > size_max, size_max, size);
  grad = where(trend < 0, 0, grad);
  return std::tuple(param - where(grad > 0, size, where(grad < 0, -size, 0)), grad, size, step + 1);
}

auto lion(Value param, Value grad, Value mean, Value lr, Value beta1, Value beta2,
          Value weight_decay, Value maximize) {
  expect_state({mean});
  require_not_negative({lr, weight_decay});
  require_decay_rates({beta1, beta2});

  grad = descent(grad, param, maximize);
  return std::tuple(param * (1 - lr * weight_decay) - sign(average(mean, grad, beta1)) * lr,
                    average(mean, grad, beta2));
}

}  // namespace

Recipe SGDOptions::recipe() const {
  static const Rule rule = make_rule(
      "sgd", {{.name = "momentum_buffer", .kind = Kind::Average, .needs = {"momentum"}}},
      {{.name = "momentum_started", .kind = Kind::Other, .needs = {"momentum", "dampening"}}},
      {"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"}, body_of(sgd));
  return {&rule, {lr, momentum, dampening, weight_decay, nesterov, maximize}};
}

Recipe ASGDOptions::recipe() const {
  static const Rule rule =
      make_rule("asgd", {{"ax", Kind::Other}},
                {step_count(), {"eta", Kind::Other, "lr"}, {"mu", Kind::Other, 1.0}},
                {"lr", "lambd", "alpha", "t0", "weight_decay", "maximize"}, body_of(asgd));
  return {&rule, {lr, lambd, alpha, t0, weight_decay, maximize}};
}

Recipe AdagradOptions::recipe() const {
  static const Rule rule = make_rule(
      "adagrad", {{"sum", Kind::SumOfSquares, "initial_accumulator_value"}}, {step_count()},
      {"lr", "lr_decay", "weight_decay", "eps", "maximize"}, body_of(adagrad));
  return recipe_with(rule, {lr, lr_decay, weight_decay, eps, maximize},
                     {"initial_accumulator_value", initial_accumulator_value});
}

Recipe RMSpropOptions::recipe() const {
  static const Rule rule =
      make_rule("rmsprop",
                {{"square_avg", Kind::AverageOfSquares},
                 {.name = "momentum_buffer", .kind = Kind::Average, .needs = {"momentum"}},
                 {.name = "grad_avg", .kind = Kind::Center, .needs = {"centered"}}},
                {step_count()}, {"lr", "alpha", "eps", "weight_decay", "momentum", "maximize"},
                body_of(rmsprop));
  return recipe_with(rule, {lr, alpha, eps, weight_decay, momentum, maximize},
                     {"centered", centered});
}

Recipe AdadeltaOptions::recipe() const {
  static const Rule rule = make_rule(
      "adadelta", {{"square_avg", Kind::AverageOfSquares}, {"acc_delta", Kind::AverageOfSquares}},
      {step_count()}, {"lr", "rho", "eps", "weight_decay", "maximize"}, body_of(adadelta));
  return {&rule, {lr, rho, eps, weight_decay, maximize}};
}

Recipe RpropOptions::recipe() const {
  static const Rule rule = make_rule(
      "rprop", {{"prev", Kind::Other}, {"step_size", Kind::Other, "lr"}}, {step_count()},
      {"eta_minus", "eta_plus", "step_size_min", "step_size_max", "maximize"}, body_of(rprop));
  return recipe_with(rule, {eta_minus, eta_plus, step_size_min, step_size_max, maximize},
                     {"lr", lr});
}

Recipe LionOptions::recipe() const {
  static const Rule rule =
      make_rule("lion", {{"exp_avg", Kind::Average}}, {},
                {"lr", "beta1", "beta2", "weight_decay", "maximize"}, body_of(lion));
  return {&rule, {lr, beta1, beta2, weight_decay, maximize}};
}

}  // namespace lanewise
