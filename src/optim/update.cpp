#include "optim/update.h"

#include "core/text.h"
#include "formats/precision.h"
#include "ops/checks.h"
#include "ops/squares.h"
#include "optim/state.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

constexpr size_t kParams = 0;
constexpr size_t kGrads = 1;

Value unscaled(Value grad, Value scale) {
  expect_trainable(grad);
  return scale.present() ? grad * (1 / scale) : grad;
}

/// The first phase. It writes nothing of the caller's.
std::vector<Value> measure(std::span<const Value> arguments) {
  const Value grad = unscaled(arguments[0], arguments[1]);
  const Value weight = arguments[2];
  const Value skipped_steps = arguments[3];
  const SquareSums sums = sum_squares(weight.present() ? grad * weight : grad, Over::All);
  std::vector<Value> results(sums.begin(), sums.end());
  // All the parameters settle the step side by side, so they cannot add to the count, but they can
  // each write the same sum of a copy. No sum is negative: adding that zero makes the copy a total,
  // which needs no launch of its own.
  if (skipped_steps.present()) results.push_back(skipped_steps + (sums[0] < 0));
  return results;
}

/// The second phase: everything that is decided once for the whole step. Gives the gradient to use.
Value settle(Value grad, const StepScalars<Value>& step) {
  grad = unscaled(grad, step.scale);
  Value skip = step.found_inf.present() ? step.found_inf != 0 : Value(false);
  if (step.sums[0].present()) {
    const Value norm = root_of(step.sums);
    skip = skip | !all_finite(step.sums);
    if (step.grad_norm.present()) assign(step.grad_norm, norm);
    if (step.max_grad_norm.present()) {
      require(step.max_grad_norm > 0, step.max_grad_norm, "must be positive");
      grad = grad * clip_factor(step.max_grad_norm, norm);
    }
  }
  if (step.skipped.present()) assign(step.skipped, skip);
  if (step.skipped_before.present()) assign(step.skipped_steps, step.skipped_before + skip);
  skip_if(skip);
  return grad;
}

/// The third phase: one trace of a pass over the parameters.
class Update {
 public:
  Update(const Rule& rule, std::span<const Value> arguments) : rule_(rule) {
    const auto take = [&](size_t count) {
      const std::span<const Value> taken = arguments.first(count);
      arguments = arguments.subspan(count);
      return taken;
    };
    tensors_ = take(definition().tensors.size());
    const std::span<const Value> masters = take(kMasterStorages);
    scalars_ = take(definition().scalars.size());
    step_.for_each([&](const char* /*name*/, Value& scalar) { scalar = take(1)[0]; });
    norm_sums_ = take(rule.norms);

    find_storage(masters);
    find_factors();
    inputs_ = {storage_->read(param_), settle(tensors_[kGrads], step_)};
    for (const Value& state : states()) inputs_.push_back(plain_storage().read({state}));
    inputs_.insert(inputs_.end(), scalars_.begin(), scalars_.end());
  }

  /// Runs the rule's kernel, and stores what it gives.
  void run() {
    const std::vector<Value> updated = definition().body(inputs_);
    expect_count(updated, 1 + states().size() + rule_.scalar_states + rule_.norms);
    refuse_reductions_of_shards();
    if (!rule_.finish) storage_->write(param_, updated[0], noise_for(0));
    size_t next = 1;
    for (const Value& state : states()) {
      if (state.present()) plain_storage().write({state}, updated[next], noise_for(next));
      ++next;
    }
    for (const Value& state : scalars_.first(rule_.scalar_states)) {
      const Value value = updated[next++];
      if (state.present() && state.strength() != Value::Strength::Number) assign(state, value);
    }
    for (const Value& total : norm_sums_) {
      Value x = cast(updated[next++], accumulator());
      if (step_.weights.present()) x = x * step_.weights;
      assign(total, sum(x * x, Over::Tensor));
    }
    if (step_.step.present()) assign(step_.step, step_.step + 1);
  }

  /// Runs the rule's second pass, and stores the parameter.
  void finish() {
    for (const Value& total : norm_sums_) inputs_.push_back(sqrt(total));
    const std::vector<Value> updated = rule_.finish(inputs_);
    expect_count(updated, 1);
    storage_->write(param_, updated[0], noise_for(0));
  }

 private:
  const Definition& definition() const { return rule_.kernel.definition(); }
  std::span<const Value> states() const { return tensors_.subspan(kGrads + 1); }

  void find_storage(std::span<const Value> masters) {
    param_ = {tensors_[kParams]};
    expect_trainable(param_.own);
    for (size_t k = 0; step_.master_weights && k < masters.size(); ++k) {
      const MasterStorage& storage = master_storages()[k];
      if (storage.param != param_.own.dtype()) continue;
      if (!masters[k].present() || masters[k].dtype() != storage.dtype) {
        refuse_dtype(masters[k], text("must be ", storage.dtype));
      }
      storage_ = &storage;
      param_.companion = masters[k];
    }
  }

  void find_factors() const {
    for (size_t k = kGrads + 1; const StateList& list : state_lists(rule_)) {
      if (list.is_factor() && tensors_[k].present())
        per_line(tensors_[k], list.per == Rule::State::Per::Rows ? -1 : -2);
      ++k;
    }
  }

  /// Only a rule's norms are added up over the processes.
  void refuse_reductions_of_shards() const {
    if (!step_.offsets.present() || Trace::current().requests.empty()) return;
    throw ValueError(text(definition().name, ": has a reduction, so its parameters cannot be ",
                          "sharded: each process would reduce only its own part"));
  }

  /// `output` is the place among the rule's results.
  Noise noise_for(size_t output) const {
    if (!step_.stochastic) return {};
    const std::optional<size_t> own = own_step_count(rule_);
    const Value count = own ? scalars_[*own] : step_.step;
    return
        [this, count, output] { return rounding_noise(step_.seed, count, output, step_.offsets); };
  }

  void expect_count(const std::vector<Value>& updated, size_t wanted) const {
    if (updated.size() == wanted) return;
    throw ValueError(text(definition().name, ": gives ", updated.size(),
                          " values, but a rule gives ", wanted,
                          ": the parameter, and then each state"));
  }

  const Rule& rule_;
  /// The rule's own arguments, as they are stored.
  std::span<const Value> tensors_;
  std::span<const Value> scalars_;
  StepScalars<Value> step_;
  /// Where the sum of squares behind each of the rule's norms goes.
  std::span<const Value> norm_sums_;
  Stored param_;
  const Storage* storage_ = &plain_storage();
  /// The rule's arguments as it sees them.
  std::vector<Value> inputs_;
};

Kernel pass_kernel(const Rule& rule, void (Update::*pass)()) {
  Definition update = rule.kernel.definition();
  for (const MasterStorage& storage : master_storages()) update.tensors.emplace_back(storage.name);
  StepScalars<Value>().for_each(
      [&](const char* name, Value /*scalar*/) { update.scalars.emplace_back(name); });
  update.scalars.insert(update.scalars.end(), rule.norms, "norm_sums");
  update.broadcasts = false;
  update.gaps_in = kGrads;
  update.body = [rule, pass](std::span<const Value> arguments) {
    (Update(rule, arguments).*pass)();
    return std::vector<Value>();
  };
  return Kernel(std::move(update));
}

}  // namespace

Kernel measure_kernel(const Rule& rule) {
  check_rule(rule);
  const Definition& own = rule.kernel.definition();
  return Kernel({.name = own.name,
                 .tensors = {own.tensors[kGrads]},
                 .scalars = {"scale", "weights", "skipped_steps"},
                 .body = measure,
                 .gaps_in = 0});
}

Kernel update_kernel(const Rule& rule) { return pass_kernel(rule, &Update::run); }

Kernel finish_kernel(const Rule& rule) { return pass_kernel(rule, &Update::finish); }

}  // namespace lanewise
