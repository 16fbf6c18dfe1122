// The fused training step, around any optimizer's rule.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "lanewise/plan.h"

namespace lanewise {

/// An optimizer, written once. Its kernel takes the tensors `params`, `grads` and the state, then
/// the scalars: each tensor's own state, and the hyperparameters. It returns the new `params` and
/// the new value of each state, in that order. State that is absent stays absent.
struct Rule {
  Kernel kernel;
  /// How many of the scalars are state, such as a step count.
  size_t scalar_states = 0;
};

struct StepOptions {
  /// Clips the gradients to this 2-norm, taken over all of them.
  std::optional<double> max_grad_norm{};
  /// The loss scale, by which the gradients are divided. With it or `max_grad_norm`, a step whose
  /// gradients are not finite is skipped.
  Tensors scale{};
  /// If this is not zero, the step is skipped.
  Tensors found_inf{};
  /// Takes the norm after unscaling and before clipping, if the step has measured it.
  Tensors grad_norm{};
  /// Takes 1 if the step is skipped, and otherwise 0.
  Tensors skipped{};
  /// Splits the lists into runs of these sizes; a hyperparameter may have a value for each.
  std::span<const size_t> groups{};
  Stream stream{};
  Host* host = nullptr;
};

/// Runs a rule in three phases that never wait for the device: it reads the gradients for their
/// norm; settles the skip, the clip factor and each tensor's scalars; and updates. The gradients
/// are only read. Its plans are kept from step to step.
class FusedStep {
 public:
  explicit FusedStep(const Rule& rule);

  /// The arguments are those of the rule's kernel. A parameter without a gradient is left alone.
  void operator()(std::span<const Argument> arguments, const StepOptions& options = {});

 private:
  /// False if there is no gradient.
  bool measure(const Argument& grads, const StepOptions& options, Host& host);

  Kernel measure_;
  Kernel update_;
  Plan measure_plan_;
  Plan update_plan_;
  Tensor sums_;
  std::vector<Argument> arguments_;
};

}  // namespace lanewise
