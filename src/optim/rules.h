// What the optimizers' rules share. None of them uses fma: some devices flush subnormals in it
// alone, and an idle moment gets there.
#pragma once

#include <initializer_list>
#include <tuple>

#include "lanewise/optim.h"
#include "ops/checks.h"

namespace lanewise {

using Kind = Rule::State::Kind;

/// Adapts a formula to Definition::body.
template <class Results, class... Values>
auto body_of(Results (*formula)(Values...)) {
  return spread<sizeof...(Values)>(formula);
}

/// A rule whose kernel has the parameters that these name, in this order after the gradients.
inline Rule make_rule(const char* name, std::initializer_list<Rule::State> tensors,
                      std::initializer_list<Rule::State> scalars,
                      std::initializer_list<const char*> hyperparameters,
                      decltype(Definition::body) body) {
  Definition kernel{name, {"params", "grads"}, {}, std::move(body)};
  for (const Rule::State& state : tensors) kernel.tensors.push_back(state.name);
  for (const Rule::State& state : scalars) kernel.scalars.push_back(state.name);
  kernel.scalars.insert(kernel.scalars.end(), hyperparameters.begin(), hyperparameters.end());
  Rule rule{.kernel = Kernel(std::move(kernel)), .scalar_states = scalars.size(), .state = tensors};
  rule.state.insert(rule.state.end(), scalars);
  return rule;
}

/// For a rule whose state depends on an option that its kernel does not take.
inline Recipe recipe_with(const Rule& rule, std::vector<Argument> hyperparameters,
                          const std::pair<std::string, double>& option) {
  InitialState state = InitialState::of(&rule, hyperparameters, {&option, 1});
  return {&rule, std::move(hyperparameters), std::move(state)};
}

inline Rule::State step_count() { return {"step", Kind::Other}; }

/// State that is absent is refused where it is needed.
inline void expect_state(std::initializer_list<Value> states) {
  for (const Value& state : states) {
    const bool is_tensor = state.present() && state.strength() != Value::Strength::Number;
    if (is_tensor) expect_trainable(state);
  }
}

/// A schedule that ends at zero may miss it by a rounding error, as PyTorch's LinearLR does.
inline void require_not_negative(std::initializer_list<Value> numbers) {
  for (const Value& x : numbers) {
    require((x > -1e-14) & isfinite(x), x, "must be finite and not negative");
  }
}

inline void require_decay_rates(std::initializer_list<Value> rates) {
  for (const Value& x : rates) require((x >= 0) & (x < 1), x, "must be in [0, 1)");
}

/// The gradient of what is minimized, as precise as the parameter.
inline Value descent(Value grad, Value param, Value maximize) {
  return promote(maximize ? -grad : grad, param);
}

/// With the gradient of an L2 penalty. No decay leaves it alone, even beside an infinite parameter.
inline Value penalized(Value grad, Value param, Value weight_decay) {
  return where(weight_decay != 0, grad + param * weight_decay, grad);
}

/// Exponential moving averages.
inline Value average(Value mean, Value x, Value rate) { return mean * rate + x * (1 - rate); }
inline Value average_square(Value mean, Value x, Value rate) {
  return mean * rate + x * (1 - rate) * x;
}

/// Of a base that is not negative.
inline Value power(Value base, Value exponent) { return exp(exponent * log(base)); }

}  // namespace lanewise
