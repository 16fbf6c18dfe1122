#include "lanewise/scaling.h"

#include <cmath>
#include <utility>

#include "core/text.h"
#include "lanewise/norm.h"
#include "math/format.h"
#include "ops/checks.h"

namespace lanewise {
namespace {

void unscale(Value grad, Value found_inf, Value inv_scale) {
  expect_trainable(grad);
  // What is not finite before is not finite after, whatever the factor.
  const Value unscaled = cast(grad * inv_scale, grad.dtype());
  raise_if(!isfinite(unscaled), found_inf);
  assign(grad, where(promote(inv_scale, grad) == 1, grad, unscaled));
}

void update_scale(Value scale, Value tracker, Value found_inf, Value growth, Value backoff,
                  Value interval) {
  expect_trainable(scale);
  if (!is_integer(tracker.dtype())) refuse_dtype(tracker, "must be an integer");
  require((growth >= 1) & isfinite(growth), growth, "must be finite and at least 1");
  require((backoff > 0) & (backoff <= 1), backoff, "must be in (0, 1]");
  require(interval > 0, interval, "must be positive");

  const Value overflowed = found_inf != 0;
  // An interval may be longer than the tracker's dtype can count, and is then never over.
  const int64_t most =
      size_of(tracker.dtype()) == 8
          ? INT64_MAX
          : (int64_t{1} << (8 * size_of(tracker.dtype()) - int{is_signed(tracker.dtype())})) - 1;
  const Value due = (interval - 1 <= most) & (tracker >= min(interval - 1, most));
  const Value changed =
      cast(where(overflowed, scale * backoff, where(due, scale * growth, scale)), scale.dtype());
  const double least_normal = std::ldexp(1.0, float_format(scale.dtype()).min_exponent());
  assign(scale, where(isfinite(changed) & (changed >= least_normal), changed, scale));
  assign(tracker, where(overflowed | due, 0, tracker + 1));
}

}  // namespace

void unscale_(Tensors grads, Tensors found_inf, const Argument& inv_scale, const Options& options) {
  static const Kernel run = kernel("unscale_", {"grads"}, {"found_inf", "inv_scale"}, unscale);
  run({grads, found_inf, inv_scale}, options);
}

void update_scale_(Tensors scale, Tensors growth_tracker, Tensors found_inf, double growth_factor,
                   double backoff_factor, int64_t growth_interval, const Options& options) {
  static const Kernel run({"update_scale_",
                           {},
                           {"scale", "growth_tracker", "found_inf", "growth_factor",
                            "backoff_factor", "growth_interval"},
                           spread<6>(update_scale)});
  run({scale, growth_tracker, found_inf, growth_factor, backoff_factor, growth_interval}, options);
}

GradScaler::GradScaler(Device device, ScalerOptions options)
    : options_(options),
      scale_(Tensor::empty({}, DType::Float32)),
      growth_tracker_(Tensor::zeros({}, DType::Int32, device)),
      any_skipped_(Tensor::zeros({}, DType::Float32, device)) {
  if (!std::isnormal(options.init_scale) || options.init_scale < 0) {
    throw ValueError(text("GradScaler: init_scale is ", options.init_scale,
                          ", but must be positive and finite"));
  }
  *static_cast<float*>(scale_.data()) = options.init_scale;
  scale_ = scale_.to(device);
}

void GradScaler::update(Stream stream) {
  if (flags_.empty()) throw ValueError("GradScaler: update needs a step before it");
  const std::vector<Tensor> flags = std::exchange(flags_, {});
  if (flags.size() > 1) norm(flags, 1, false, {.out = any_skipped_, .stream = stream});
  update_scale_(scale_, growth_tracker_, flags.size() > 1 ? any_skipped_ : flags[0],
                options_.growth_factor, options_.backoff_factor, options_.growth_interval,
                {.stream = stream});
}

}  // namespace lanewise
