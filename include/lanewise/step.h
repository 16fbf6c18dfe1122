// The fused training step, around any optimizer's rule.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "lanewise/plan.h"

namespace lanewise {

/// An optimizer, written once. Its kernel takes the tensors `params`, `grads` and the state, then
/// the scalars: each tensor's own state, and the hyperparameters. It returns the new `params` and
/// the new value of each state, in that order. State that is absent stays absent.
struct Rule {
  /// What an optimizer must know to make one of the kernel's states. An option is a hyperparameter
  /// or another setting of the optimizer, by its name.
  struct State {
    /// Which formats suit the values. An Average is of gradients or updates. A Center is one whose
    /// square is taken off an AverageOfSquares, which 8 bits would turn negative.
    enum class Kind : uint8_t { Unknown, Average, AverageOfSquares, SumOfSquares, Other, Center };

    std::string name;
    Kind kind = Kind::Unknown;
    /// Its first value: a number, or an option.
    std::variant<double, std::string> first = 0.0;
    /// It is absent if one of these options is zero.
    std::vector<std::string> needs{};

    /// What a tensor has one value for. A parameter of two dimensions or more has Rows and Columns,
    /// in its last two; any other has state for VectorElements instead.
    enum class Per : uint8_t { Elements, Rows, Columns, VectorElements };
    Per per = Per::Elements;
  };

  Kernel kernel;
  /// How many of the scalars are state, such as a step count. One that is passed as a number is
  /// the caller's to advance.
  size_t scalar_states = 0;

  /// A rule that needs the norms of whole tensors, as LAMB does, takes two passes. Its kernel
  /// leaves the parameter as it is, and returns this many more values after the state.
  size_t norms = 0;
  /// The second pass. It takes the kernel's arguments, now with the new state, and then each of
  /// those values' 2-norms over its tensor. It returns the new parameter. A rule may have this
  /// pass without any norm, and then sees 8-bit state as it was stored.
  decltype(Definition::body) finish{};

  /// State that is not declared here is always made, and starts at zero.
  std::vector<State> state{};
};

/// How parameters and state of under 32 bits are kept.
struct Precision {
  /// For new state. By default the parameter's, but float32 for float16 and with `master_weights`.
  /// Do not ask for float16 where the state holds squares: those of small gradients underflow.
  std::optional<DType> state_dtype{};
  /// NearestEven or Stochastic, for the parameters and the state.
  Rounding rounding = Rounding::NearestEven;
  uint64_t seed = 0;
  /// Updates a float32 value of each 16-bit parameter.
  bool master_weights = false;
  /// 8 codes the averages of each parameter that has two dimensions or more.
  std::optional<int> state_bits{};
};

/// State that a Precision adds to a rule's, with gaps for the parameters that need none.
struct PrecisionState {
  /// float32, for float16 parameters.
  Tensors master{};
  /// int16, for bfloat16 parameters: the master's bits, less those of the parameter.
  Tensors master_remainder{};
  /// 0-d. Stochastic rounding counts here if the rule has no scalar state named "step".
  Tensors step{};
  /// uint8. None, or for each of the rule's Averages and AveragesOfSquares, in the kernel's order:
  /// its codes, and then its scales. Where a parameter has these, the rule's own list has a gap.
  std::vector<Tensors> coded{};
};

/// For parameters that are split among processes.
struct Shards {
  /// Adds up a small tensor over the processes, in place and in the stream's order.
  std::function<void(const Tensor&)> all_reduce{};
  /// 0-d, for each parameter: 1 / sqrt(n) if n of those processes hold the same elements.
  Tensors weights{};
  /// 0-d int64, for each parameter: its first element's index in the whole, for the noise.
  Tensors offsets{};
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
  Precision precision{};
  PrecisionState precision_state{};
  Shards shards{};
  /// An integer that goes up by one if the step is skipped. Beside `found_inf`, it also has the
  /// step check the gradients itself.
  Tensors skipped_steps{};
  /// The caller has checked the gradients, so `scale` and `found_inf` are taken as they are.
  bool is_checked = false;
  /// Called when the arguments have been accepted and nothing is written yet, and between a rule's
  /// two passes. They may put more work on the stream, and are called for a skipped step too.
  std::function<void()> before_update{};
  std::function<void()> before_finish{};
};

/// Runs a rule in three phases that never wait for the device: it reads the gradients for their
/// norm; settles the skip, the clip factor and each tensor's scalars; and updates. The gradients
/// are only read. Its plans are kept from step to step.
class FusedStep {
 public:
  explicit FusedStep(const Rule& rule);

  /// The arguments are those of the rule's kernel. A parameter without a gradient is left alone.
  void operator()(std::span<const Argument> arguments, const StepOptions& options = {});

  const Rule& rule() const { return rule_; }

 private:
  void check(std::span<const Argument> arguments, const Precision& precision) const;
  /// False if there is no gradient.
  bool measure(const Argument& grads, const StepOptions& options, Host& host);
  void add_step_scalars(const StepOptions& options, bool has_measured, bool flattened);
  void add_norm_sums(const Tensors& params, Host& host);

  Rule rule_;
  Kernel measure_;
  Kernel update_;
  std::optional<Kernel> finish_;
  Plan measure_plan_;
  Plan update_plan_;
  Plan finish_plan_;
  /// What measuring leaves: the gradients' sums of squares, and a copy of `skipped_steps`.
  Tensor sums_;
  Tensor skipped_before_;
  /// The sums of squares behind a rule's norms, and a view of them for each norm.
  Tensor norm_sums_;
  std::vector<Tensor> norm_lists_;
  /// Of `update_` and `finish_`, kept so that a steady step allocates nothing.
  std::vector<Argument> arguments_;
};

}  // namespace lanewise
