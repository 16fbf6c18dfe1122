#include "lanewise/step.h"

#include <array>

#include "core/shape.h"
#include "core/text.h"
#include "ops/checks.h"
#include "ops/squares.h"

namespace lanewise {
namespace {

constexpr size_t kGrads = 1;

/// The scalars that the step adds to a rule's.
struct Extras {
  static constexpr std::array kNames{"max_grad_norm", "scale",     "found_inf",  "grad_norm",
                                     "skipped",       "small_sum", "middle_sum", "large_sum"};
  Value max_grad_norm, scale, found_inf, grad_norm, skipped;
  SquareSums sums;

  explicit Extras(std::span<const Value> v)
      : max_grad_norm(v[0]),
        scale(v[1]),
        found_inf(v[2]),
        grad_norm(v[3]),
        skipped(v[4]),
        sums{v[5], v[6], v[7]} {}
};

Value unscaled(Value grad, Value scale) {
  expect_trainable(grad);
  return scale.present() ? grad * (1 / scale) : grad;
}

/// The second phase: everything that is decided once for the whole step. Gives the gradient to use.
Value settle(Value grad, const Extras& extras) {
  grad = unscaled(grad, extras.scale);
  Value skip = extras.found_inf.present() ? extras.found_inf != 0 : Value(false);
  if (extras.sums[0].present()) {
    const Value norm = root_of(extras.sums);
    skip = skip | !all_finite(extras.sums);
    if (extras.grad_norm.present()) assign(extras.grad_norm, norm);
    if (extras.max_grad_norm.present()) {
      require(extras.max_grad_norm > 0, extras.max_grad_norm, "must be positive");
      grad = grad * clip_factor(extras.max_grad_norm, norm);
    }
  }
  if (extras.skipped.present()) assign(extras.skipped, skip);
  skip_if(skip);
  return grad;
}

Kernel update_kernel(const Rule& rule) {
  Definition update = rule.kernel.definition();
  const size_t tensors = update.tensors.size();
  if (tensors <= kGrads || rule.scalar_states > update.scalars.size()) {
    throw ValueError(
        text(update.name, ": a rule takes the parameters, the gradients and its state"));
  }
  update.scalars.insert(update.scalars.end(), Extras::kNames.begin(), Extras::kNames.end());
  update.broadcasts = false;
  update.gaps_in = kGrads;
  update.body = [rule, written = tensors + rule.scalar_states](std::span<const Value> arguments) {
    const Definition& own = rule.kernel.definition();
    std::vector<Value> values(arguments.begin(), arguments.end() - Extras::kNames.size());
    expect_trainable(values[0]);
    values[kGrads] = settle(values[kGrads], Extras(arguments.last(Extras::kNames.size())));
    const std::vector<Value> updated = own.body(values);
    if (updated.size() + 1 != written) {
      throw ValueError(text(own.name, ": gives ", updated.size(), " values, but a rule gives ",
                            written - 1, ": the parameter, and then each state"));
    }
    for (size_t k = 0; k < updated.size(); ++k) {
      const Value& target = arguments[k < kGrads ? k : k + 1];
      if (target.present()) assign(target, updated[k]);
    }
    return std::vector<Value>();
  };
  return Kernel(std::move(update));
}

Kernel measure_kernel(const Definition& rule) {
  return Kernel({rule.name,
                 {rule.tensors.size() > kGrads ? rule.tensors[kGrads] : ""},
                 {"scale"},
                 spread<2>([](Value grad, Value scale) {
                   return sum_squares(unscaled(grad, scale), Over::All);
                 }),
                 true,
                 0});
}

}  // namespace

FusedStep::FusedStep(const Rule& rule)
    : measure_(measure_kernel(rule.kernel.definition())), update_(update_kernel(rule)) {}

bool FusedStep::measure(const Argument& grads, const StepOptions& options, Host& host) {
  if (grads.size() == 0) return false;
  const auto place = [this, &host](size_t result, size_t /*index*/, const View& wanted) {
    if (sums_.data() == nullptr || sums_.dtype() != wanted.dtype ||
        sums_.device() != wanted.device) {
      const int64_t size = std::tuple_size_v<SquareSums>;
      const int64_t stride = 1;
      sums_ = host.allocate({nullptr, &size, &stride, 1, wanted.dtype, true, wanted.device});
    }
    return element(sums_, result).data;
  };
  const std::array<Argument, 2> arguments{grads, options.scale};
  measure_plan_.bind(measure_, {.arguments = arguments, .allocate = place});
  host.run(measure_plan_, options.stream);
  return measure_plan_.results() > 0;
}

void FusedStep::operator()(std::span<const Argument> arguments, const StepOptions& options) {
  const Definition& update = update_.definition();
  const size_t wanted = update.tensors.size() + update.scalars.size() - Extras::kNames.size();
  if (arguments.size() != wanted) {
    throw TypeError(
        text(update.name, ": takes ", wanted, " arguments, but got ", arguments.size()));
  }
  Host plain;
  Host& host = options.host != nullptr ? *options.host : plain;
  // The first phase writes nothing of the caller's, so the device starts on it while the host
  // checks the rest.
  const bool measures =
      (options.max_grad_norm || options.scale) && measure(arguments[kGrads], options, host);

  arguments_.assign(arguments.begin(), arguments.end());
  arguments_.insert(arguments_.end(),
                    {options.max_grad_norm ? Scalar(*options.max_grad_norm) : Scalar(),
                     options.scale, options.found_inf, options.grad_norm, options.skipped});
  for (size_t k = 0; k < std::tuple_size_v<SquareSums>; ++k) {
    arguments_.emplace_back(measures ? Scalar(element(sums_, k)) : Scalar());
  }
  update_plan_.bind(update_, {.arguments = arguments_, .groups = options.groups});
  host.run(update_plan_, options.stream);
}

}  // namespace lanewise
