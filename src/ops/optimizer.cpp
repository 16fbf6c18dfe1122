// The state of a C++ optimizer.
#include <algorithm>

#include "core/text.h"
#include "lanewise/optim.h"
#include "plan/layout.h"

namespace lanewise {
namespace {

/// float16 cannot hold a squared gradient.
Tensor state_like(const Tensor& param) {
  const View view = param.view();
  Dimensions shape;
  broadcast(shape, view);
  const Dimensions strides = strides_like(shape, std::span(&view, 1));
  return Tensor::zeros(param.shape(),
                       param.dtype() == DType::Float16 ? DType::Float32 : param.dtype(),
                       param.device(), {strides.span().begin(), strides.span().end()});
}

}  // namespace

Optimizer::Optimizer(const Rule& rule, std::vector<Tensor> params,
                     const std::vector<std::string>& unused)
    : step_(rule), params_(std::move(params)) {
  const Definition& definition = rule.kernel.definition();
  const Device device = params_.empty() ? Device() : params_[0].device();
  const auto count = static_cast<int64_t>(params_.size());
  const auto add_state = [&](const std::string& name, const auto& make) {
    std::vector<Tensor>& tensors = states_.emplace_back(name, params_.size()).second;
    if (std::ranges::count(unused, name) > 0) return;
    for (int64_t i = 0; i < count; ++i) tensors[i] = make(i);
  };
  for (const std::string& name : std::span(definition.tensors).subspan(2)) {
    add_state(name, [&](int64_t i) { return state_like(params_[i]); });
  }
  for (const std::string& name : std::span(definition.scalars).first(rule.scalar_states)) {
    const Tensor all = Tensor::zeros({count}, DType::Float32, device);
    add_state(name, [&](int64_t i) { return all.as_strided({}, {}, i); });
  }
  const bool is_wide = std::ranges::count(params_, DType::Float64, &Tensor::dtype) > 0;
  grad_norm_ = Tensor::zeros({}, is_wide ? DType::Float64 : DType::Float32, device);
  step_skipped_ = Tensor::zeros({}, DType::Float32, device);
}

const std::vector<Tensor>& Optimizer::state(std::string_view name) const {
  std::vector<std::string_view> choices;
  for (const auto& [known, tensors] : states_) {
    if (known == name) return tensors;
    choices.push_back(known);
  }
  throw ValueError(text("state: name is '", name, "', but must be one of ", join(choices)));
}

void Optimizer::run(Tensors grads, Tensors scale, Stream stream) {
  // As a list, since one tensor would serve as every parameter's gradient.
  const auto fetch = [](const void* list, size_t i) {
    return (*static_cast<const Tensors*>(list))[i];
  };
  std::vector<Argument> arguments{params_, Tensors(&grads, fetch, grads.size(), true)};
  for (const auto& [name, tensors] : states_) arguments.emplace_back(tensors);
  for (const Argument& number : hyperparameters()) arguments.push_back(number);
  step_(arguments, {.max_grad_norm = max_grad_norm,
                    .scale = scale,
                    .grad_norm = grad_norm_,
                    .skipped = step_skipped_,
                    .stream = stream});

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
