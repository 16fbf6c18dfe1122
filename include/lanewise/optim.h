// Optimizers for C++ programs.
#pragma once

#include <optional>
#include <vector>

#include "lanewise/scaling.h"
#include "lanewise/step.h"

namespace lanewise {

/// PyTorch's Adam and AdamW. Tensors: params, grads, exp_avg, exp_avg_sq, and max_exp_avg_sq for
/// AMSGrad. Scalars: step, lr, beta1, beta2, eps, weight_decay, decoupled_weight_decay, maximize.
const Rule& adam_rule();
/// The same rule under the name "adamw", for its errors.
const Rule& adamw_rule();

/// A rule, its parameters and its state.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// A gradient for each parameter, on any layout; a default Tensor leaves its parameter alone.
  void step(Tensors grads, Stream stream = {});
  /// The same for gradients of a scaled loss. They are not written, so they stay scaled.
  void step(Tensors grads, GradScaler& scaler, Stream stream = {});

  const std::vector<Tensor>& params() const { return params_; }
  /// A tensor for each parameter, under the name that the rule gives it. Write to them to resume.
  const std::vector<Tensor>& state(std::string_view name) const;

  /// 0-d, on the device. The last step's norm, if it had a scaler or `max_grad_norm`.
  const Tensor& grad_norm() const { return grad_norm_; }
  /// 0-d float32, on the device: 1 if the last step was skipped.
  const Tensor& step_skipped() const { return step_skipped_; }

  std::optional<double> max_grad_norm;

 protected:
  /// Makes zeroed state, but for the names in `unused`.
  Optimizer(const Rule& rule, std::vector<Tensor> params, const std::vector<std::string>& unused);

  /// The rule's scalars after its state, as they are now.
  virtual std::vector<Argument> hyperparameters() const = 0;

 private:
  void run(Tensors grads, Tensors scale, Stream stream);

  FusedStep step_;
  std::vector<Tensor> params_;
  std::vector<std::pair<std::string, std::vector<Tensor>>> states_;
  Tensor grad_norm_;
  Tensor step_skipped_;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// By default 0 for Adam, and 0.01 for AdamW.
  std::optional<double> weight_decay{};
  bool amsgrad = false;
  bool maximize = false;
};

class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, false) {}

  /// Read at every step, all but `amsgrad`.
  AdamOptions options;

 protected:
  Adam(std::vector<Tensor> params, const AdamOptions& options, bool decoupled);
  std::vector<Argument> hyperparameters() const override;

 private:
  bool decoupled_;
};

class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> params, const AdamOptions& options = {})
      : Adam(std::move(params), options, true) {}
};

}  // namespace lanewise
