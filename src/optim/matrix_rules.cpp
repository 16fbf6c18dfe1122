#include "optim/matrix_rules.h"

#include <cmath>

#include "math/format.h"
#include "optim/rules.h"

namespace lanewise {
namespace {

using Per = Rule::State::Per;

/// The distance from 1 to the next number.
double epsilon_of(DType dtype) { return std::ldexp(1.0, -float_format(dtype).mantissa_bits); }

auto adafactor(Value param, Value grad, Value rows, Value columns, Value variance, Value step,
               Value lr, Value beta2_decay, Value eps1, Value eps2, Value d, Value weight_decay,
               Value maximize) {
  expect_state({rows, columns, variance, step});
  if (!eps1.present()) eps1 = epsilon_of(param.dtype());
  require_not_negative({lr, eps1, eps2, weight_decay});
  require(beta2_decay <= 0, beta2_decay, "must not be positive");
  require(d >= 1, d, "must be at least 1");

  grad = descent(grad, param, maximize);
  const Value steps = promote(step + 1, param);
  const Value weight = power(steps, beta2_decay);
  const bool is_factored = rows.present();
  Value estimate;
  if (is_factored) {
    rows = lerp(rows, mean(grad * grad, kRow), weight);
    columns = lerp(columns, mean(grad * grad, Group::axis(-2)), weight);
    estimate = rows / max(mean(rows, Group::axis(-2)), eps1) * columns;
  } else {
    estimate = variance = lerp(variance, grad * grad, weight);
  }
  const Value update = grad / sqrt(max(estimate, eps1 * eps1));

  // By way of the rows, so that both of these are measured in one launch.
  const auto rms = [&](Value x) {
    return sqrt(mean(is_factored ? mean(x * x, kRow) : x * x, Over::Tensor));
  };
  const Value rate = max(rms(param), eps2) * min(rsqrt(steps), lr) / max(rms(update) / d, 1);
  return std::tuple(param * (1 - lr * weight_decay) - update * rate, rows, columns, variance,
                    step + 1);
}

auto muon(Value param, Value grad, Value mean, Value /*update*/, Value lr, Value weight_decay,
          Value momentum, Value nesterov, Value eps) {
  expect_state({mean});
  require_not_negative({lr, weight_decay, momentum, eps});

  grad = promote(grad, param);
  mean = lerp(mean, grad, 1 - momentum);
  // The products are in bfloat16, and PyTorch rounds to it at these three places.
  const auto rounded = [](Value x) { return cast(x, DType::BFloat16); };
  const Value direction = rounded(nesterov ? lerp(grad, mean, momentum) : mean);
  const Value norm = rounded(sqrt(sum(direction * direction, Over::Tensor)));
  return std::tuple(param, mean, rounded(direction / max(norm, eps)));
}

Value finish_muon(Value param, Value /*grad*/, Value /*mean*/, Value update, Value lr,
                  Value weight_decay, Value /*momentum*/, Value /*nesterov*/, Value /*eps*/) {
  return param * (1 - lr * weight_decay) - promote(update, param) * lr;
}

}  // namespace

Rule adafactor_rule() {
  return make_rule("adafactor",
                   {{.name = "row_var", .kind = Kind::Other, .per = Per::Rows},
                    {.name = "col_var", .kind = Kind::Other, .per = Per::Columns},
                    {.name = "variance", .per = Per::VectorElements}},
                   {step_count()},
                   {"lr", "beta2_decay", "eps1", "eps2", "d", "weight_decay", "maximize"},
                   body_of(adafactor));
}

Rule muon_rule() {
  Rule rule = make_rule("muon", {{"momentum_buffer", Kind::Average}, {"update", Kind::Other}}, {},
                        {"lr", "weight_decay", "momentum", "nesterov", "eps"}, body_of(muon));
  rule.finish = body_of(finish_muon);
  return rule;
}

}  // namespace lanewise
