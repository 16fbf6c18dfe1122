#include "optim/matrix_rules.h"

#include <cmath>

#include "math/format.h"
#include "optim/rules.h"

namespace lanewise {
namespace {

using Per = Rule::State::Per;

/// The distance from 1 to the next number.
double epsilon_of(DType dtype) { return std::ldexp(1.0, -float_format(dtype).mantissa_bits); }

/// One value for each matrix. The mean of the state itself would be taken down every column, as of
/// any input that broadcasts; made from a row's width, each term is a row's.
Value mean_of_rows(Value rows) {
  return mean(where(sum(Value(1), kRow) > 0, rows, 0), Group::axis(-2));
}

/// The averages have a pass of their own, so that the others read them and need not work them out.
auto adafactor(Value param, Value grad, Value rows, Value columns, Value variance, Value step,
               Value lr, Value beta2_decay, Value eps1, Value eps2, Value d, Value weight_decay,
               Value /*maximize*/) {
  expect_state({rows, columns, variance, step});
  require_not_negative({lr, eps2, weight_decay});
  if (eps1.present()) require_not_negative({eps1});
  require(beta2_decay <= 0, beta2_decay, "must not be positive");
  require(d >= 1, d, "must be at least 1");

  grad = promote(grad, param);
  const Value weight = power(promote(step + 1, param), beta2_decay);
  if (rows.present()) {
    rows = lerp(rows, mean(grad * grad, kRow), weight);
    columns = lerp(columns, mean(grad * grad, Group::axis(-2)), weight);
  } else {
    variance = lerp(variance, grad * grad, weight);
  }
  return std::tuple(param, rows, columns, variance, step + 1);
}

Value finish_adafactor(Value param, Value grad, Value rows, Value columns, Value variance,
                       Value step, Value lr, Value /*beta2_decay*/, Value eps1, Value eps2, Value d,
                       Value weight_decay, Value maximize) {
  if (!eps1.present()) eps1 = epsilon_of(param.dtype());
  if (rows.present()) variance = rows / max(mean_of_rows(rows), eps1) * columns;
  const Value update = descent(grad, param, maximize) / sqrt(max(variance, eps1 * eps1));

  // By way of the rows, so that both of these are measured in one launch.
  const auto rms = [&](Value x) {
    return sqrt(mean(rows.present() ? mean(x * x, kRow) : x * x, Over::Tensor));
  };
  const Value limit = min(rsqrt(promote(step, param)), lr);
  const Value rate = max(rms(param), eps2) * limit / max(rms(update) / d, 1);
  return param * (1 - lr * weight_decay) - update * rate;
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
  Rule rule = make_rule("adafactor",
                        {{.name = "row_var", .kind = Kind::Other, .per = Per::Rows},
                         {.name = "col_var", .kind = Kind::Other, .per = Per::Columns},
                         {.name = "variance", .per = Per::VectorElements}},
                        {step_count()},
                        {"lr", "beta2_decay", "eps1", "eps2", "d", "weight_decay", "maximize"},
                        body_of(adafactor));
  rule.finish = body_of(finish_adafactor);
  return rule;
}

Rule muon_rule() {
  Rule rule = make_rule("muon", {{"momentum_buffer", Kind::Average}, {"update", Kind::Other}}, {},
                        {"lr", "weight_decay", "momentum", "nesterov", "eps"}, body_of(muon));
  rule.finish = body_of(finish_muon);
  return rule;
}

}  // namespace lanewise
