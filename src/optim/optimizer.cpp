// The state of a C++ optimizer.
#include <algorithm>
#include <numeric>

#include "core/enums.h"
#include "core/text.h"
#include "lanewise/optim.h"
#include "ops/checks.h"
#include "optim/state.h"

namespace lanewise {
namespace {

/// Dense, with its axes in the order that the parameter's have in memory.
Tensor zeros_like(const Tensor& param, DType dtype) {
  const Shape& shape = param.shape();
  std::vector<size_t> inside_out(shape.size());
  std::iota(inside_out.rbegin(), inside_out.rend(), 0);
  std::ranges::stable_sort(inside_out, {}, [&](size_t k) { return std::abs(param.strides()[k]); });
  Shape strides(shape.size());
  for (int64_t stride = 1; const size_t axis : inside_out) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return Tensor::zeros(shape, dtype, param.device(), strides);
}

/// Zeros for each parameter, with gaps for those that have none of this state.
std::vector<Tensor> make_list(const StateList& list, const std::vector<Tensor>& params,
                              const Precision& precision) {
  std::vector<Tensor> tensors(params.size());
  Tensor scalars;  // one allocation for the whole list
  for (size_t i = 0; i < params.size(); ++i) {
    const std::optional<DType> dtype = list.dtype_for(params[i].dtype(), precision);
    if (!dtype || !list.suits_rank(params[i].shape().size(), precision)) continue;
    if (list.is_factor() || list.is_coded()) {
      tensors[i] = Tensor::zeros(list.shape_for(params[i].shape()), *dtype, params[i].device());
      continue;
    }
    if (list.is_scalar() && scalars.data() == nullptr) {
      scalars = Tensor::zeros({std::ssize(params)}, *dtype, params[0].device());
    }
    tensors[i] = list.is_scalar() ? scalars.as_strided({}, {}, static_cast<int64_t>(i))
                                  : zeros_like(params[i], *dtype);
  }
  return tensors;
}

void fill(const std::vector<Tensor>& tensors, const Argument& value) {
  static const Kernel run({.name = "fill",
                           .tensors = {"x", "value"},
                           .scalars = {},
                           .body = spread<2>([](Value x, Value y) { assign(x, y); }),
                           .gaps_in = 0});
  const auto first = std::ranges::find_if(tensors, [](auto& x) { return x.view().present(); });
  if (first == tensors.end()) return;
  run({tensors, value});
  synchronize(first->device());
}

void fill_coded(const CodedStorage& coding, const std::vector<Tensor>& codes,
                const std::vector<Tensor>& scales, double value) {
  for (size_t i = 0; i < codes.size(); ++i) {
    if (!codes[i].view().present() || codes[i].size() == 0) continue;
    const int64_t rows = codes[i].shape()[0];
    const int64_t width = codes[i].size() / rows;
    coding.encode({value, codes[i].as_strided({rows, width}, {width, 1}), scales[i]});
    synchronize(codes[i].device());
  }
}

}  // namespace

Optimizer::Optimizer(const Rule& rule, std::vector<Tensor> params,
                     const std::vector<std::string>& unused)
    : Optimizer(rule, std::move(params), {.unused = unused}, {}) {}

Optimizer::Optimizer(const Rule& rule, std::vector<Tensor> params, const InitialState& initial,
                     const Precision& precision)
    : step_(rule), precision_(precision), params_(std::move(params)) {
  const Definition& definition = rule.kernel.definition();
  check_enum(precision.rounding, kRoundingCount, definition.name, ": rounding");
  check_enum(precision.state_dtype.value_or(DType{}), kDTypeCount, definition.name,
             ": state_dtype");
  if (const auto dtype = precision.state_dtype; dtype && !is_trainable(*dtype)) {
    throw TypeError(text(definition.name, ": state_dtype is ", *dtype,
                         ", but must be float16, bfloat16, float32 or float64"));
  }
  check_state_bits(rule, precision, initial.unused);
  for (const StateList& list : state_lists(rule)) {
    const std::string own = list.is_coded() ? states_[list.stands_for].first : list.name;
    std::vector<Tensor>& tensors = states_.emplace_back(list.name, params_.size()).second;
    if (std::ranges::count(initial.unused, own) > 0) continue;
    tensors = make_list(list, params_, precision);
    if (list.starts_as_parameter()) fill(tensors, params_);
    const bool are_scales = list.holds == StateList::Holds::Scales;
    if (are_scales) fill(tensors, kSmallestScale);
    for (const auto& [name, value] : initial.values) {
      if (name != own || value == 0) continue;
      if (are_scales) fill_coded(*list.coding, states_.end()[-2].second, tensors, value);
      if (!list.is_coded()) fill(tensors, value);
    }
  }

  const Device device = params_.empty() ? Device() : params_[0].device();
  const bool is_wide = std::ranges::count(params_, DType::Float64, &Tensor::dtype) > 0;
  grad_norm_ = Tensor::zeros({}, is_wide ? DType::Float64 : DType::Float32, device);
  step_skipped_ = Tensor::zeros({}, DType::Float32, device);
  skipped_steps_ = Tensor::zeros({}, DType::Int32, device);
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
  for (const auto& [name, tensors] : states_) arguments.emplace_back(tensors);
  PrecisionState precision_state = take_precision_state(step_.rule(), arguments);
  if (!precision_.state_bits) precision_state.coded.clear();  // they are all gaps
  for (const Argument& number : hyperparameters()) arguments.push_back(number);
  step_(arguments, {.max_grad_norm = max_grad_norm,
                    .scale = scale,
                    .grad_norm = grad_norm_,
                    .skipped = step_skipped_,
                    .stream = stream,
                    .precision = precision_,
                    .precision_state = precision_state,
                    .skipped_steps = skipped_steps_});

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
