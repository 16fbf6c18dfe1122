// Dynamic loss scaling. Nothing here waits for the device.
#pragma once

#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

/// Multiplies gradients by `inv_scale` in place, and sets `found_inf` to 1 if any is not finite
/// before or after. The flag is never cleared.
void unscale_(Tensors grads, Tensors found_inf, const Argument& inv_scale,
              const Options& options = {});

/// Backs the scale off if `found_inf` is not zero, and grows it after `growth_interval` good steps
/// in a row. A change that would leave the scale infinite or subnormal is dropped.
void update_scale_(Tensors scale, Tensors growth_tracker, Tensors found_inf, double growth_factor,
                   double backoff_factor, int64_t growth_interval, const Options& options = {});

struct ScalerOptions {
  float init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
};

/// A loss scale on a device. Several optimizers may share one.
class GradScaler {
 public:
  explicit GradScaler(Device device = {}, ScalerOptions options = {});

  /// 0-d float32: multiply the loss by it.
  const Tensor& scale() const { return scale_; }
  /// 0-d int32: the good steps since the scale last changed.
  const Tensor& growth_tracker() const { return growth_tracker_; }

  /// Takes note of a step's 0-d float32 flag, which `update` will read.
  void record(const Tensor& skipped) { flags_.push_back(skipped); }

  /// Once after each round of steps.
  void update(Stream stream = {});

 private:
  ScalerOptions options_;
  Tensor scale_;
  Tensor growth_tracker_;
  Tensor any_skipped_;
  std::vector<Tensor> flags_;
};

}  // namespace lanewise
