#include "schedule/stages.h"

#include "core/lock.h"
#include "ir/lower.h"
#include "schedule/stage_builder.h"

namespace lanewise {
namespace {

using Form = ArgumentType::Form;

std::vector<Result> run_body(const Definition& kernel, Trace& trace) {
  const int first_result = first_result_slot(kernel);
  std::vector<Value> arguments;
  for (int slot = 0; slot < skip_slot(kernel); ++slot) arguments.push_back(trace.argument(slot));
  if (const Value skip = trace.argument(skip_slot(kernel)); skip.present()) skip_if(skip);

  const std::vector<Value> values = kernel.body(arguments);
  const size_t given = trace.types.size() - first_result;
  if (given != 0 && given != values.size()) {
    fail<ValueError>("out has ", given, " places, but the kernel has ", values.size(), " results");
  }
  if (values.size() > kMaxParameters) {
    fail<ValueError>("a kernel may have at most ", kMaxParameters, " results");
  }
  std::vector<Result> results;
  for (const Value& value : values) {
    const int slot = first_result + static_cast<int>(results.size());
    const uint8_t depends = trace.graph[value.node()].depends;
    const bool is_new = given == 0 || trace.types[slot].form == Form::Absent;
    if (is_new && trace.skip != kNone) {
      fail<ValueError>("a call that may be skipped needs out=, since new tensors would stay unset");
    }
    const Promoted fresh = common_type({DType::Bool, Value::Strength::Tensor}, value);
    results.push_back({(depends & kOnTotal) != 0      ? Result::Kind::Total
                       : (depends & kOnSubtotal) != 0 ? Result::Kind::PerTensor
                                                      : Result::Kind::Elements,
                       is_new ? fresh.dtype : trace.types[slot].dtype});
    trace.store(slot, value, results.back().dtype);
  }
  return results;
}

/// When an effect takes place.
enum class Phase : uint8_t { Prologue, Elements, Subtotals, Totals };

class Splitter {
 public:
  Splitter(const Definition& kernel, Trace& trace)
      : trace_(trace),
        first_result_(first_result_slot(kernel)),
        handover_{trace, run_body(kernel, trace)} {}

  Stages split() {
    using Role = StageBuilder::Role;
    stages_.results = handover_.results;
    stages_.written.resize(first_result_ + handover_.results.size());
    for (const Effect& effect : trace_.effects) survey(effect);

    // Last stage first: each leaves a list of what it needs from those before it.
    StageBuilder totals(handover_, Role::Fold, first_result_);
    StageBuilder subtotals(handover_, Role::Fold, first_result_);
    StageBuilder elements(handover_, Role::Elements, first_result_);
    StageBuilder prologue(handover_, Role::Prologue, first_result_);
    if (trace_.skip != kNone && has_elements_) elements.skip(trace_.skip);
    for (const Effect& effect : trace_.effects) {
      switch (phase_of(effect)) {
        case Phase::Totals: totals.write(effect); break;
        case Phase::Subtotals: subtotals.write(effect); break;
        case Phase::Prologue: prologue.write(effect); break;
        case Phase::Elements:
          effect.is_flag ? elements.write(effect, Op::Raise) : elements.store(effect);
      }
    }
    elements.write_partials();
    prologue.write_carried();

    finish(totals, stages_.totals);
    finish(subtotals, stages_.subtotals);
    finish(elements, stages_.elements);
    finish(prologue, stages_.prologue);
    stages_.carried_bytes = static_cast<int>(handover_.carried.size()) * kCarriedSize;
    for (const Id id : handover_.reductions) {
      stages_.reductions.push_back({trace_.graph[id].op, trace_.graph[id].type});
    }
    build_numbers();
    return std::move(stages_);
  }

 private:
  uint8_t depends(const Effect& effect) const {
    return trace_.graph[effect.value].depends | trace_.graph[effect.condition].depends;
  }
  bool is_scalar(int slot) const {
    return slot < first_result_ && trace_.types[slot].form == Form::Scalar;
  }

  Phase phase_of(const Effect& effect) const {
    if ((depends(effect) & kOnTotal) != 0) return Phase::Totals;
    if ((depends(effect) & kOnSubtotal) != 0) return Phase::Subtotals;
    const bool by_place = (depends(effect) & kOnPlace) != 0;
    return is_scalar(effect.slot) && !by_place ? Phase::Prologue : Phase::Elements;
  }

  bool is_read(int slot) const {
    std::vector<Id> roots;
    if (trace_.skip != kNone) roots.push_back(trace_.skip);
    for (const Effect& effect : trace_.effects) {
      roots.insert(roots.end(), {effect.value, effect.condition});
    }
    const std::vector<bool> needed = trace_.graph.needed_by(roots);
    for (Id id = 0; id < trace_.graph.size(); ++id) {
      const Node& node = trace_.graph[id];
      if (needed[id] && node.op == Op::Argument && std::cmp_equal(node.imm, slot)) return true;
    }
    return false;
  }

  /// Refuses effects that have no one meaning, and notes which stages there will be.
  void survey(const Effect& effect) {
    const Phase phase = phase_of(effect);
    const int slot = effect.slot;
    stages_.written[slot] = true;
    has_elements_ |= phase != Phase::Prologue;
    if (phase == Phase::Totals && (depends(effect) & kOnTensor) != 0) {
      fail<ValueError>(trace_.label(slot), " is a total, but depends on a scalar of each tensor");
    }
    if (!is_scalar(slot)) {
      if (slot >= first_result_ || phase == Phase::Elements) return;
      fail<ValueError>(trace_.label(slot), " takes a reduction, so it must be a scalar parameter");
    }
    if (phase == Phase::Elements && !effect.is_flag) {
      fail<ValueError>(trace_.label(slot), " is a scalar, but its new value varies by element");
    }
    // A flag that is read is read before any element can raise it.
    handover_.has_prologue |=
        phase == Phase::Prologue || (phase == Phase::Elements && is_read(slot));

    const bool rows_differ = !effect.is_flag && (depends(effect) & kOnTensor) != 0;
    const bool rows_race = phase != Phase::Elements && (rows_differ || is_read(slot));
    const bool per_tensor = trace_.types[slot].per_tensor;
    if (phase == Phase::Totals ? per_tensor : !per_tensor && rows_race) stages_.contested = slot;
  }

  void finish(StageBuilder& builder, std::optional<Stage>& stage) const {
    stage = builder.finish();
    if (stage) stage->program.group_words = static_cast<int>(handover_.words.size());
  }

  void build_numbers() {
    std::vector<Id> roots = handover_.words;
    stages_.group_words = static_cast<int>(roots.size());
    for (const Requirement& requirement : trace_.requirements) {
      roots.insert(roots.end(), {requirement.condition, requirement.subject});
      stages_.checks.push_back(
          {requirement.parameter, trace_.graph[requirement.subject].type, requirement.need});
    }
    Graph numbers;
    uint64_t place = 0;
    const auto copy = [&](Id, const Node& node) { return numbers.add(node); };
    for (const Id value : rewrite(trace_.graph, roots, copy)) {
      numbers.add({Op::Store, numbers[value].type, {value, kNone, kNone}, place++});
    }
    stages_.numbers = lower(numbers, [](const Graph& graph, const Node& node) {
      return node.op == Op::Cast && is_plain(cast_spec(graph, node));
    });
  }

  Trace& trace_;
  int first_result_;
  Handover handover_;
  Stages stages_;
  bool has_elements_ = false;
};

}  // namespace

std::shared_ptr<const Stages> stages_for(const Kernel& kernel, const Signature& signature,
                                         const Trace::Label& label) {
  Kernel::Cache& cache = *kernel.cache();
  {
    const std::scoped_lock lock(setup_mutex());
    const auto known = cache.traced.find(signature);
    if (known != cache.traced.end()) return known->second;
  }
  Trace trace(cache.definition.name, signature.types, signature.accumulator, label);
  auto stages = std::make_shared<const Stages>(Splitter(cache.definition, trace).split());
  const std::scoped_lock lock(setup_mutex());
  return cache.traced.try_emplace(signature, std::move(stages)).first->second;
}

}  // namespace lanewise
