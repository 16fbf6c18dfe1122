// The state of a C++ optimizer.
#include <algorithm>

#include "core/text.h"
#include "lanewise/optim.h"
#include "ops/checks.h"
#include "plan/layout.h"

namespace lanewise {
namespace {

/// The lists of a PrecisionState, which come last.
constexpr size_t kPrecisionLists = 3;

Tensor zeros_like(const Tensor& param, DType dtype) {
  const View view = param.view();
  Dimensions shape;
  broadcast(shape, view);
  const Dimensions strides = strides_like(shape, std::span(&view, 1));
  return Tensor::zeros(param.shape(), dtype, param.device(),
                       {strides.span().begin(), strides.span().end()});
}

DType state_dtype(DType param, const Precision& precision) {
  // float16 cannot hold a squared gradient.
  const bool widens =
      param == DType::Float16 || (param == DType::BFloat16 && precision.master_weights);
  return precision.state_dtype.value_or(widens ? DType::Float32 : param);
}

void fill(Tensors tensors, const Argument& value) {
  static const Kernel run = kernel("fill", {"x", "value"}, [](Value x, Value y) { assign(x, y); });
  run({tensors, value});
  if (tensors.size() > 0) synchronize(tensors[0].device);
}

}  // namespace

Optimizer::Optimizer(const Rule& rule, std::vector<Tensor> params,
                     const std::vector<std::string>& unused)
    : Optimizer(rule, std::move(params), {.unused = unused}, {}) {}

Optimizer::Optimizer(const Rule& rule, std::vector<Tensor> params, const InitialState& initial,
                     const Precision& precision)
    : step_(rule), precision_(precision), params_(std::move(params)) {
  const Definition& definition = rule.kernel.definition();
  if (const auto dtype = precision.state_dtype; dtype && !is_trainable(*dtype)) {
    throw TypeError(text(definition.name, ": state_dtype is ", *dtype,
                         ", but must be float16, bfloat16, float32 or float64"));
  }
  const Device device = params_.empty() ? Device() : params_[0].device();
  const auto count = static_cast<int64_t>(params_.size());
  const auto add_state = [&](const std::string& name, bool is_used, const auto& make) {
    std::vector<Tensor>& tensors = states_.emplace_back(name, params_.size()).second;
    if (!is_used || std::ranges::count(initial.unused, name) > 0) return;
    for (int64_t i = 0; i < count; ++i) tensors[i] = make(i);
    for (const auto& [named, value] : initial.values) {
      if (named == name && value != 0) fill(tensors, value);
    }
  };
  const auto add_scalars = [&](const std::string& name, bool is_used) {
    const Tensor all = Tensor::zeros({count}, DType::Float32, device);
    add_state(name, is_used, [&](int64_t i) { return all.as_strided({}, {}, i); });
  };
  const auto add_masters = [&](const std::string& name, DType of, DType dtype) {
    add_state(name, precision.master_weights, [&](int64_t i) {
      return params_[i].dtype() == of ? zeros_like(params_[i], dtype) : Tensor();
    });
  };

  for (const std::string& name : std::span(definition.tensors).subspan(2)) {
    add_state(name, true, [&](int64_t i) {
      return zeros_like(params_[i], state_dtype(params_[i].dtype(), precision));
    });
  }
  const auto scalars = std::span(definition.scalars).first(rule.scalar_states);
  for (const std::string& name : scalars) add_scalars(name, true);
  // A master of zero does not round to its parameter, so the first step takes the parameter.
  add_masters("master", DType::Float16, DType::Float32);
  add_masters("master_remainder", DType::BFloat16, DType::Int16);
  add_scalars("step", precision.rounding == Rounding::Stochastic &&
                          std::ranges::count(scalars, "step") == 0);

  const bool is_wide = std::ranges::count(params_, DType::Float64, &Tensor::dtype) > 0;
  grad_norm_ = Tensor::zeros({}, is_wide ? DType::Float64 : DType::Float32, device);
  step_skipped_ = Tensor::zeros({}, DType::Float32, device);
}

const std::vector<Tensor>& Optimizer::state(std::string_view name) const {
  std::vector<std::string_view> choices;
  for (const auto& [known, tensors] : states_) {
    if (known == name) return tensors;
    if (std::ranges::count(choices, known) == 0) choices.push_back(known);
  }
  throw ValueError(text("state: name is '", name, "', but must be one of ", join(choices)));
}

void Optimizer::run(Tensors grads, Tensors scale, Stream stream) {
  // As a list, since one tensor would serve as every parameter's gradient.
  const auto fetch = [](const void* list, size_t i) {
    return (*static_cast<const Tensors*>(list))[i];
  };
  std::vector<Argument> arguments{params_, Tensors(&grads, fetch, grads.size(), true)};
  const auto added = std::span(states_).last(kPrecisionLists);
  for (const auto& [name, tensors] : std::span(states_).first(states_.size() - added.size())) {
    arguments.emplace_back(tensors);
  }
  for (const Argument& number : hyperparameters()) arguments.push_back(number);
  step_(arguments, {.max_grad_norm = max_grad_norm,
                    .scale = scale,
                    .grad_norm = grad_norm_,
                    .skipped = step_skipped_,
                    .stream = stream,
                    .precision = precision_,
                    .precision_state = {added[0].second, added[1].second, added[2].second}});

  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].present()) return;
  }
  // Nothing was launched, and a scaler must not read the flag of an earlier step.
  static const Kernel clear = kernel("step", {"skipped"}, [](Value flag) { assign(flag, 0); });
  clear({step_skipped_}, {.stream = stream});
}

void Optimizer::step(Tensors grads, Stream stream) { run(grads, {}, stream); }

void Optimizer::step(Tensors grads, GradScaler& scaler, Stream stream) {
  run(grads, scaler.scale(), stream);
  scaler.record(step_skipped_);
}

}  // namespace lanewise
