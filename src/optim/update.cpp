#include "optim/update.h"

#include "core/text.h"
#include "formats/precision.h"
#include "ops/checks.h"
#include "ops/squares.h"
#include "optim/matrices.h"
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

/// A parameter or a state, and its format.
struct Kept {
  Stored stored;
  const Storage* storage = &plain_storage();

  Value read() const { return storage->read(stored); }
  void write(Value value, const Noise& noise) const { storage->write(stored, value, noise); }
};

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
    for (const Value& state : tensors_.subspan(kGrads + 1)) states_.push_back({{state}});
    for (const StateList& list : state_lists(rule)) {
      if (list.holds == StateList::Holds::Codes) find_codes(list, take(2));
    }
    scalars_ = take(definition().scalars.size());
    step_.for_each([&](const char* /*name*/, Value& scalar) { scalar = take(1)[0]; });
    norm_sums_ = take(rule.norms);

    find_storage(masters);
    find_factors();
    inputs_ = {param_.read(), settle(tensors_[kGrads], step_)};
    for (const Kept& state : states_) inputs_.push_back(state.read());
    inputs_.insert(inputs_.end(), scalars_.begin(), scalars_.end());
  }

  /// Runs the rule's kernel, and stores what it gives.
  void run() {
    const std::vector<Value> updated = run_kernel();
    if (!rule_.finish) param_.write(updated[0], noise_for(0));
    if (!stores_late()) store_state(updated);
    for (size_t next = updated.size() - rule_.norms; const Value& total : norm_sums_) {
      Value x = cast(updated[next++], accumulator());
      if (step_.weights.present()) x = x * step_.weights;
      assign(total, sum(x * x, Over::Tensor));
    }
  }

  /// Runs the rule's second pass, and stores the parameter.
  void finish() {
    if (stores_late()) {
      const std::vector<Value> updated = run_kernel();
      store_state(updated);
      for (size_t k = 1; k < updated.size() - rule_.norms; ++k) {
        if (is_stored(inputs_[kGrads + k])) inputs_[kGrads + k] = updated[k];
      }
    }
    for (const Value& total : norm_sums_) inputs_.push_back(sqrt(total));
    const std::vector<Value> updated = run_body(rule_.finish);
    expect_count(updated, 1);
    param_.write(updated[0], noise_for(0));
  }

 private:
  const Definition& definition() const { return rule_.kernel.definition(); }

  /// Norms are those of the new state before it is rounded, which codes are too coarse to carry
  /// into the second pass. So the first leaves the state alone, and the second computes it again.
  bool stores_late() const { return is_coded_ && rule_.norms > 0; }

  static bool is_stored(Value state) {
    return state.present() && state.strength() != Value::Strength::Number;
  }

  void find_storage(std::span<const Value> masters) {
    const Value param = tensors_[kParams];
    expect_trainable(param);
    param_ = {{param}};
    for (size_t k = 0; step_.master_weights && k < masters.size(); ++k) {
      const MasterStorage& storage = master_storages()[k];
      if (storage.param != param.dtype()) continue;
      if (!masters[k].present() || masters[k].dtype() != storage.dtype) {
        refuse_dtype(masters[k], text("must be ", storage.dtype));
      }
      param_ = {{param, masters[k]}, &storage};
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

  /// `given` is the codes and the scales.
  void find_codes(const StateList& list, std::span<const Value> given) {
    if (!given[0].present() && !given[1].present()) return;
    Kept& state = states_[list.stands_for];
    if (state.stored.own.present()) {
      refuse_dtype(state.stored.own, text("must be left out beside ", list.name));
    }
    state = {{given[0], given[1]}, list.coding};
    is_coded_ = true;
  }

  /// Refuses a body that names an axis of a flattened parameter, since it would get another.
  std::vector<Value> run_body(const decltype(Definition::body)& body) const {
    int& rank = Trace::current().rank_needed;
    const int before = std::exchange(rank, 0);
    std::vector<Value> updated = body(inputs_);
    if (rank > 0 && is_coded_ && step_.flattened) refuse_flattening(rule_);
    rank = std::max(rank, before);
    return updated;
  }

  std::vector<Value> run_kernel() const {
    std::vector<Value> updated = run_body(definition().body);
    expect_count(updated, 1 + states_.size() + rule_.scalar_states + rule_.norms);
    refuse_reductions_of_shards();
    return updated;
  }

  void store_state(const std::vector<Value>& updated) const {
    size_t next = 1;
    for (const Kept& state : states_) {
      const bool has_codes = state.storage != &plain_storage();
      if (state.stored.own.present()) state.write(updated[next], noise_for(next, has_codes));
      ++next;
    }
    for (const Value& state : scalars_.first(rule_.scalar_states)) {
      const Value value = updated[next++];
      if (is_stored(state)) assign(state, value);
    }
    if (step_.step.present()) assign(step_.step, step_.step + 1);
  }

  /// `output` is the place among the rule's results.
  Noise noise_for(size_t output, bool is_needed = false) const {
    if (!is_needed && !step_.stochastic) return {};
    const std::optional<size_t> own = own_step_count(rule_);
    const Value count = own ? scalars_[*own] : step_.step;
    return [this, count, output] {
      return (is_coded_ ? coded_noise : rounding_noise)(step_.seed, count, output, step_.offsets);
    };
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
  Kept param_;
  /// The rule's tensors after the gradient.
  std::vector<Kept> states_;
  /// Whether any of them is kept as codes.
  bool is_coded_ = false;
  /// The rule's arguments as it sees them.
  std::vector<Value> inputs_;
};

Kernel pass_kernel(const Rule& rule, void (Update::*pass)()) {
  Definition update = rule.kernel.definition();
  for (const MasterStorage& storage : master_storages()) update.tensors.emplace_back(storage.name);
  for (const StateList& list : state_lists(rule)) {
    if (list.is_coded()) update.tensors.push_back(list.name);
  }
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
