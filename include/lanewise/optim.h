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

/// The state that does not start as zeros.
struct InitialState {
  /// State that is not made at all.
  std::vector<std::string> unused{};
  std::vector<std::pair<std::string, double>> values{};

  /// What a rule's declarations come to, given its hyperparameters and any other options that they
  /// name. One that is not given as a number leaves its state made, and starting at zero.
  static InitialState of(const Rule* rule, std::span<const Argument> hyperparameters,
                         std::span<const std::pair<std::string, double>> others = {});
};

/// What an optimizer's options come to.
struct Recipe {
  const Rule* rule = nullptr;
  /// The rule's scalars after its state.
  std::vector<Argument> hyperparameters;
  InitialState state = InitialState::of(rule, hyperparameters);
};

/// A rule, its parameters and its state.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// A gradient for each parameter, on any layout; a default Tensor leaves its parameter alone.
  void step(Tensors grads, Stream stream = {});
  /// The same for gradients of a scaled loss. They are not written, so they stay scaled.
  void step(Tensors grads, GradScaler& scaler, Stream stream = {});

  const std::vector<Tensor>& params() const { return params_; }
  /// A tensor for each parameter, under the name that the rule or PrecisionState gives it. Write to
  /// them to resume.
  const std::vector<Tensor>& state(std::string_view name) const;

  /// 0-d, on the device. The last step's norm, if it had a scaler or `max_grad_norm`.
  const Tensor& grad_norm() const { return grad_norm_; }
  /// 0-d float32, on the device: 1 if the last step was skipped.
  const Tensor& step_skipped() const { return step_skipped_; }
  /// 0-d int32, on the device: how many steps have been skipped.
  const Tensor& skipped_steps() const { return skipped_steps_; }

  std::optional<double> max_grad_norm;

 protected:
  /// Makes zeroed state, but for the names in `unused`.
  Optimizer(const Rule& rule, std::vector<Tensor> params, const std::vector<std::string>& unused);
  Optimizer(const Rule& rule, std::vector<Tensor> params, const InitialState& initial,
            const Precision& precision);

  /// The rule's scalars after its state, as they are now.
  virtual std::vector<Argument> hyperparameters() const = 0;

 private:
  void run(Tensors grads, Tensors scale, Stream stream);

  FusedStep step_;
  Precision precision_;
  std::vector<Tensor> params_;
  /// The rule's, and then PrecisionState's.
  std::vector<std::pair<std::string, std::vector<Tensor>>> states_;
  Tensor grad_norm_;
  Tensor step_skipped_;
  Tensor skipped_steps_;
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

  Recipe recipe(bool decoupled) const;
};

class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> params, const AdamOptions& options = {},
                const Precision& precision = {})
      : Adam(std::move(params), options, precision, false) {}

  /// Read at every step, all but `amsgrad`.
  AdamOptions options;

 protected:
  Adam(std::vector<Tensor> params, const AdamOptions& options, const Precision& precision,
       bool decoupled);
  std::vector<Argument> hyperparameters() const override;

 private:
  bool decoupled_;
};

class AdamW : public Adam {
 public:
  explicit AdamW(std::vector<Tensor> params, const AdamOptions& options = {},
                 const Precision& precision = {})
      : Adam(std::move(params), options, precision, true) {}
};

/// The optimizer of any options that have a `recipe()`.
template <class Settings>
class OptimizerOf : public Optimizer {
 public:
  explicit OptimizerOf(std::vector<Tensor> params, const Settings& options = {},
                       const Precision& precision = {})
      : Optimizer(*options.recipe().rule, std::move(params), options.recipe().state, precision),
        options(options) {}

  /// Read at every step. Which state there is, and its first value, the constructor has decided.
  Settings options;

 protected:
  std::vector<Argument> hyperparameters() const override {
    return options.recipe().hyperparameters;
  }
};

// PyTorch's optimizers, with its options and defaults.

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  Recipe recipe() const;
};
using SGD = OptimizerOf<SGDOptions>;

struct ASGDOptions {
  double lr = 1e-2;
  double lambd = 1e-4;
  double alpha = 0.75;
  double t0 = 1e6;
  double weight_decay = 0;
  bool maximize = false;

  Recipe recipe() const;
};
using ASGD = OptimizerOf<ASGDOptions>;

struct AdagradOptions {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;

  Recipe recipe() const;
};
using Adagrad = OptimizerOf<AdagradOptions>;

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  Recipe recipe() const;
};
using RMSprop = OptimizerOf<RMSpropOptions>;

struct AdadeltaOptions {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  bool maximize = false;

  Recipe recipe() const;
};
using Adadelta = OptimizerOf<AdadeltaOptions>;

struct RpropOptions {
  double lr = 1e-2;
  double eta_minus = 0.5;
  double eta_plus = 1.2;
  double step_size_min = 1e-6;
  double step_size_max = 50;
  bool maximize = false;

  Recipe recipe() const;
};
using Rprop = OptimizerOf<RpropOptions>;

struct AdamaxOptions {
  double lr = 2e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool maximize = false;

  Recipe recipe() const;
};
using Adamax = OptimizerOf<AdamaxOptions>;

struct NAdamOptions {
  double lr = 2e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;

  Recipe recipe() const;
};
using NAdam = OptimizerOf<NAdamOptions>;

struct RAdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;

  Recipe recipe() const;
};
using RAdam = OptimizerOf<RAdamOptions>;

// Others.

/// Steps by the sign of the momentum, with decoupled weight decay.
struct LionOptions {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
  bool maximize = false;

  Recipe recipe() const;
};
using Lion = OptimizerOf<LionOptions>;

/// AdamW's update, times the ratio of the parameter's norm to the update's.
struct LAMBOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0.01;
  bool bias_correction = true;
  /// If false, the trust ratio is 1.
  bool adapt = true;
  bool maximize = false;

  Recipe recipe() const;
};
using LAMB = OptimizerOf<LAMBOptions>;

/// Adam with the options and defaults of apex and DeepSpeed.
struct FusedAdamOptions {
  double lr = 1e-3;
  bool bias_correction = true;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool adam_w_mode = true;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;

  Recipe recipe() const;
};
using FusedAdam = OptimizerOf<FusedAdamOptions>;

}  // namespace lanewise
