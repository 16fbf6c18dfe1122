// Loss scaling, norms and clipping.
#include "lanewise/scaling.h"

#include "caller.h"
#include "lanewise/norm.h"
#include "module.h"

namespace lanewise {

using namespace nb::literals;

void bind_scaling(nb::module_& module) {
  module.def(
      "unscale_",
      [](nb::handle grads, nb::handle found_inf, nb::handle inv_scale) {
        Caller caller(Caller::Gradients::Ignored);
        unscale_(caller.written(grads), caller.written(found_inf),
                 caller.argument(inv_scale, "unscale_", "inv_scale"), caller.options());
        caller.finish();
      },
      "grads"_a, "found_inf"_a, "inv_scale"_a,
      "Multiplies gradients in place, and sets found_inf to 1 if any is not finite before or "
      "after.");
  module.def(
      "update_scale_",
      [](nb::handle scale, nb::handle tracker, nb::handle found_inf, double growth, double backoff,
         int64_t interval) {
        Caller caller(Caller::Gradients::Ignored);
        update_scale_(caller.written(scale), caller.written(tracker), caller.tensors(found_inf),
                      growth, backoff, interval, caller.options());
        caller.finish();
      },
      "scale"_a, "growth_tracker"_a, "found_inf"_a, "growth_factor"_a, "backoff_factor"_a,
      "growth_interval"_a,
      "Backs the scale off after an overflow, and grows it after enough good steps in a row.");
  module.def(
      "norm",
      [](nb::handle tensors, double ord, bool per_tensor, nb::handle out) {
        Caller caller(Caller::Gradients::Ignored);
        return caller.finish(norm(caller.tensors(tensors), ord, per_tensor, caller.options(out)));
      },
      "tensors"_a, "ord"_a = 2, "per_tensor"_a = false, "out"_a = nb::none());
  module.def(
      "clip_grad_norm_",
      [](nb::handle grads, nb::handle max_norm, double ord) {
        Caller caller(Caller::Gradients::Ignored);
        return caller.finish(clip_grad_norm_(
            caller.written(grads), caller.argument(max_norm, "clip_grad_norm_", "max_norm"), ord,
            caller.options()));
      },
      "grads"_a, "max_norm"_a, "ord"_a = 2,
      "Clips gradients in place by their norm, and returns it as it was.");
  module.def(
      "clip_grads_with_norm_",
      [](nb::handle grads, nb::handle max_norm, nb::handle total_norm) {
        Caller caller(Caller::Gradients::Ignored);
        clip_grads_with_norm_(
            caller.written(grads), caller.argument(max_norm, "clip_grads_with_norm_", "max_norm"),
            caller.argument(total_norm, "clip_grads_with_norm_", "total_norm"), caller.options());
        caller.finish();
      },
      "grads"_a, "max_norm"_a, "total_norm"_a,
      "Multiplies in place by min(1, max_norm / (total_norm + 1e-6)).");
  module.def(
      "clip_grad_value_",
      [](nb::handle grads, nb::handle clip_value) {
        Caller caller(Caller::Gradients::Ignored);
        clip_grad_value_(caller.written(grads),
                         caller.argument(clip_value, "clip_grad_value_", "clip_value"),
                         caller.options());
        caller.finish();
      },
      "grads"_a, "clip_value"_a, "Clamps in place to [-clip_value, clip_value].");
}

}  // namespace lanewise
