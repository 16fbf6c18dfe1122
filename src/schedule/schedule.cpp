// Decides which stage writes what.
//
// Each effect of the trace is a sink. The last stage is built first, from the sinks that can share
// a launch. Where it meets a reduction that it cannot finish, it reads a buffer instead, and the
// filling of that buffer is a new sink for an earlier stage. That goes on until none is left. So
// for `x / sum(x)`:
//
//     flat   stores x / total    asks for the total
//     fold   writes the total    asks for its terms
//     flat   writes a term for each chunk
#include "schedule/schedule.h"

#include <tuple>

#include "core/nibbles.h"
#include "ir/lower.h"
#include "schedule/kernel_cache.h"
#include "schedule/lower_parts.h"
#include "schedule/lower_reductions.h"
#include "schedule/stage_builder.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

using Form = ArgumentType::Form;
using Kind = Program::Kind;

/// Makes each output an effect on its slot, in the dtype of its place in `out` if it has one.
std::vector<Result> store_results(Trace& trace, std::span<const Output> outputs, int first_result) {
  const size_t given = trace.types.size() - first_result;
  if (given != 0 && given != outputs.size()) {
    fail<ValueError>("out has ", given, " places, but the kernel has ", outputs.size(), " results");
  }
  std::vector<Result> results;
  for (const auto& [value, domain, like] : outputs) {
    const int slot = first_result + static_cast<int>(results.size());
    const bool is_new = given == 0 || trace.types[slot].form == Form::Absent;
    if (is_new && trace.skip != kNone) {
      fail<ValueError>("a call that may be skipped needs out=, since new tensors would stay unset");
    }
    const Promoted fresh = common_type({DType::Bool, Value::Strength::Tensor}, value);
    Result& result =
        results.emplace_back(Result{domain.scope, is_new ? fresh.dtype : trace.types[slot].dtype,
                                    like, value.present(), -1, domain.width});
    if (!value.present()) continue;
    if (like >= 0 && (is_nibble(result.dtype) || is_exponent_only(result.dtype))) {
      fail<TypeError>(trace.label(like), " has dtype ", result.dtype,
                      ", which cannot hold a gradient; detach it");
    }

    // In x + y both gradients are one tensor, as they are in PyTorch.
    const auto is_full_gradient = [&](const Result& each) {
      return each.like >= 0 && each.is_present && each.domain == Scope::element() &&
             !trace.types[each.like].lacks_axes;
    };
    for (int k = slot - first_result - 1; is_new && is_full_gradient(result) && k >= 0; --k) {
      const bool is_alike = is_full_gradient(results[k]) && results[k].dtype == result.dtype &&
                            results[k].width == result.width;
      if (is_alike && outputs[k].value.node() == value.node()) result.same_as = k;
    }
    if (result.same_as < 0) trace.store(slot, value, result.dtype);
  }
  return results;
}

/// What an effect on a parameter is written once for. Refuses one that has no one meaning.
Scope domain_of_assignment(const Trace& trace, const Effect& effect) {
  const Node& value = trace.graph[effect.value];
  const Node& condition = trace.graph[effect.condition];
  const std::string who = trace.label(effect.slot);
  const Scope row = Scope::group(Extents::row());
  const auto block = trace.blocks.find(effect.slot);
  if (block != trace.blocks.end() && block->second.leading_axes() != 0) {
    if (value.scope == Scope::group(block->second)) return value.scope;
    fail<ValueError>(who, " has one element for each column, but its new value is not a column's");
  }
  if (value.scope.is_column() || condition.scope.is_column()) {
    fail<ValueError>(who,
                     " takes a reduction over an axis other than the last, which is a result only");
  }
  if (trace.is_scalar(effect.slot)) {
    const Node& decides = effect.is_flag ? condition : value;
    if (decides.scope.is_scalar()) return decides.depth > 0 ? decides.scope : Scope::item();
    // A row has its value even if it has no elements.
    if (effect.is_flag) return domain_of(condition) == row ? row : Scope::element();
    fail<ValueError>(who, " is a scalar, but its new value varies by element");
  }
  if (block != trace.blocks.end()) {
    if (value.scope.contains(Scope::group(block->second))) return Scope::group(block->second);
    fail<ValueError>(who, " has one element for each ",
                     block->second == Extents::row() ? "row" : "block",
                     ", but its new value varies within one");
  }
  const bool is_by_row = (trace.types[effect.slot].repeats & 1) != 0 && value.scope.contains(row);
  return is_by_row ? row : Scope::element();
}

/// The width of the rows that an effect on a parameter is computed for.
int64_t width_of_assignment(const Trace& trace, const Effect& effect) {
  if (effect.is_flag) return trace.width_of(trace.graph[effect.condition]);
  const int64_t own = trace.width_of(effect.slot);
  const int64_t given = trace.graph[effect.value].width;
  if (given == own || given == kAnyWidth || given == 1) return own;
  fail<ValueError>(trace.label(effect.slot), " is ", own, " wide, but its new value is ", given,
                   " wide");
}

/// Whether a sink's stage reads the items' tensors, rather than scalars or terms.
bool reads_tensors(Scope domain) { return !domain.is_scalar() && !domain.is_column(); }

/// Whether no other unit than this very group would hold it.
bool is_unit(Scope scope) { return scope.is_local() && !is_short_run(scope.extents); }

/// A scalar parameter that takes no reduction is written before the elements, by the prologue.
bool is_early(const Trace& trace, const Sink& sink) {
  return trace.is_scalar(sink.slot) && sink.domain.is_scalar() &&
         trace.graph[sink.node].depth == 0 && trace.graph[sink.condition].depth == 0;
}

class Scheduler {
 public:
  /// `effects` have no round yet.
  Scheduler(Trace& trace, const std::vector<Sink>& effects, Variant variant, bool has_prologue)
      : graph_(trace.graph), handover_(trace, variant, has_prologue) {
    std::vector<Sink> early;
    place_effects(effects, early);
    for (Id id = 0; variant == Variant::Lockstep && id < graph_.size(); ++id) {
      const bool is_total = is_reduction(graph_[id].op) && graph_[id].scope == Scope::call();
      if (is_total) handover_.request(Sink::Kind::Reduced, id);
    }
    while (!handover_.pending.empty()) build_last_stage();
    if (has_prologue) {
      StageBuilder prologue(handover_, {.round = Stage::kPrologue});
      for (const Sink& sink : early) prologue.add(sink);
      prologue.write_carried();
      keep(prologue, std::move(early));
    }
    std::ranges::reverse(built_);
  }

  /// Whether a stage would read a scalar that has been written already.
  bool reads_too_late() const {
    for (size_t k = 0; k < built_.size(); ++k) {
      for (const Sink& sink : built_[k].sinks) {
        if (!sink.is_effect() || !handover_.trace.is_scalar(sink.slot)) continue;
        // Within a stage scalars are read first, but another workgroup may have raised a flag.
        if (is_read_from(sink.domain.is_scalar() ? k + 1 : k, sink.slot)) return true;
      }
    }
    return false;
  }

  void finish(Schedule& schedule) {
    for (size_t k = 0; k < built_.size(); ++k) note_uses(k, schedule.uses);
    schedule.host_words = static_cast<int>(handover_.words.size());
    for (Built& each : built_) {
      each.stage.program.host_words = schedule.host_words;
      schedule.stages.push_back(std::move(each.stage));
    }
    schedule.buffers = handover_.buffers;
    schedule.carried_words = static_cast<int>(handover_.carried.size());
    build_numbers(schedule);
  }

 private:
  struct Built {
    Stage stage;
    std::vector<Sink> sinks;
    std::vector<Field> reads;
  };

  /// Tensors are written in the last round that reads any, so that they can be written in place.
  void place_effects(const std::vector<Sink>& effects, std::vector<Sink>& early) {
    const auto known_in = [&](const Sink& sink) {
      return std::max(handover_.round_of(sink.node), handover_.round_of(sink.condition));
    };
    int last_reading = 0;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (!is_reduction(graph_[id].op) || !reads_tensors(handover_.terms_of(id).from)) continue;
      last_reading = std::max(last_reading, handover_.round_of_terms(id));
    }
    for (const Sink& sink : effects) {
      if (reads_tensors(sink.domain)) last_reading = std::max(last_reading, known_in(sink));
    }
    for (Sink sink : effects) {
      sink.round =
          sink.domain.per_item ? std::max(last_reading, known_in(sink)) : Stage::kLastRound;
      (is_early(handover_.trace, sink) ? early : handover_.pending).push_back(sink);
    }
  }

  static bool is_once(const Sink& sink) { return !sink.domain.per_item; }

  void build_last_stage() {
    std::vector<Sink>& pending = handover_.pending;
    const auto lateness = [](const Sink& sink) {
      return std::tuple(sink.round, is_once(sink), !reads_tensors(sink.domain));
    };
    const Sink last = std::ranges::max(pending, {}, lateness);
    std::vector<Sink> peers;
    std::ranges::copy_if(pending, std::back_inserter(peers),
                         [&](const Sink& sink) { return lateness(sink) == lateness(last); });
    if (handover_.variant == Variant::NoItems && !is_once(last)) return take(peers);
    reads_tensors(last.domain) ? build_over_tensors(std::move(peers))
                               : build_fold(std::move(peers));
  }

  void take(const std::vector<Sink>& sinks) {
    for (const Sink& sink : sinks) std::erase(handover_.pending, sink);
  }

  void build(StageBuilder& builder, std::vector<Sink> sinks) {
    take(sinks);
    for (const Sink& sink : sinks) builder.add(sink);
    keep(builder, std::move(sinks));
  }

  void keep(StageBuilder& builder, std::vector<Sink> sinks) {
    if (std::optional<Stage> stage = builder.finish()) {
      built_.push_back({std::move(*stage), std::move(sinks), std::move(builder.reads)});
    }
  }

  /// What a sink computes from.
  std::vector<Id> roots_of(const Sink& sink) const {
    if (sink.kind == Sink::Kind::Terms) return {graph_[sink.node].in[0]};
    return sink.is_effect() ? std::vector{sink.node, sink.condition} : std::vector{sink.node};
  }

  std::vector<Id> roots_of(std::span<const Sink> sinks) const {
    std::vector<Id> roots;
    for (const Sink& sink : sinks) std::ranges::copy(roots_of(sink), std::back_inserter(roots));
    return roots;
  }

  /// The last reduction that `is_wanted` holds for, among those that these sinks need. The search
  /// goes on only through rows and blocks.
  Id last_reduction(std::span<const Sink> sinks,
                    const std::function<bool(Scope)>& is_wanted) const {
    const std::vector<bool> needed = graph_.needed_by(roots_of(sinks), [&](Id id) {
      return is_reduction(graph_[id].op) && !graph_[id].scope.is_local();
    });
    Id id = graph_.size() - 1;
    while (id >= 0 && !(needed[id] && is_reduction(graph_[id].op) && is_wanted(graph_[id].scope)))
      --id;
    return id;
  }

  /// A stage that writes scalars or columns. It folds terms if its sinks need any.
  void build_fold(std::vector<Sink> sinks) {
    const Sink first = sinks[0];
    const auto domain_of = [](const Sink& sink) { return Domain(sink.domain, sink.window.count); };
    std::erase_if(sinks, [&](const Sink& sink) { return domain_of(sink) != domain_of(first); });
    const bool only_fetches = handover_.variant == Variant::Lockstep && first.is_effect() &&
                              first.domain == Scope::call();
    const auto is_own = [&](Scope scope) { return scope == first.domain && !only_fetches; };
    const Id folded =
        last_reduction(first.kind == Sink::Kind::Reduced ? std::span(&first, 1) : sinks, is_own);

    if (folded == kNone && handover_.trace.blocks.contains(first.slot) && first.domain.is_column())
      fail<ValueError>(handover_.trace.label(first.slot), " must take a reduction down its column");

    Stage stage{.round = first.round, .is_once = is_once(first), .width = domain_of(first).width};
    stage.program.kind = folded == kNone            ? Kind::Scalars
                         : first.domain.is_scalar() ? Kind::Fold
                                                    : Kind::Grouped;
    if (first.domain.is_column()) stage.unit = Extents::row();
    StageBuilder builder(handover_, std::move(stage), folded);
    std::erase_if(sinks, [&](const Sink& sink) {
      return sink.kind == Sink::Kind::Reduced && !builder.computes(sink.node);
    });
    build(builder, std::move(sinks));
  }

  /// A stage that reads tensors. The first of these to be built, which runs last, takes every
  /// effect on elements.
  void build_over_tensors(std::vector<Sink> sinks) {
    const auto is_chunked = [&](const Sink& sink) {
      return has_terms(sink, Buffer::Holds::Chunks);
    };
    const auto is_banded = [&](const Sink& sink) { return has_terms(sink, Buffer::Holds::Bands); };
    const auto needs_rows = [&](Id id) {
      return graph_[id].is_grouped || is_nibble(graph_[id].type) || reads_nibbles(graph_, id);
    };
    const auto needs_groups = [&](const Sink& sink) {
      return is_banded(sink) || sink.domain != Scope::element() ||
             std::ranges::any_of(roots_of(sink), needs_rows);
    };
    postpone_terms_of_used_columns(sinks);
    Stage stage{.round = sinks[0].round, .width = width_for(sinks)};
    std::erase_if(sinks, [&](const Sink& sink) {
      return sink.window.count != kAnyWidth && sink.window.count != stage.width;
    });
    const bool is_grouped = std::ranges::any_of(sinks, needs_groups);
    stage.program.kind = is_grouped ? Kind::Grouped : Kind::Flat;
    if (is_grouped) {
      std::erase_if(sinks, is_chunked);
      stage.unit = unit_for(sinks);
      std::erase_if(sinks,
                    [&](const Sink& sink) { return !holds(stage.unit, sink.domain.extents); });
      // The rows of a band are those of one set of axes.
      std::erase_if(sinks, [&](const Sink& sink) {
        if (!is_banded(sink)) return false;
        const uint32_t axes = graph_[sink.node].scope.extents.leading_axes();
        if (stage.unit.height != 0 || (stage.has_columns && axes != stage.column_axes)) return true;
        stage.has_columns = true;
        stage.column_axes = axes;
        return false;
      });
    }
    StageBuilder builder(handover_, std::move(stage));
    build(builder, std::move(sinks));
  }

  /// If these sinks use a column's value, an earlier stage has to write its terms in any case.
  void postpone_terms_of_used_columns(std::vector<Sink>& sinks) const {
    const std::vector<bool> needed = graph_.needed_by(roots_of(sinks));
    std::erase_if(sinks, [&](const Sink& sink) {
      return sink.kind == Sink::Kind::Terms && needed[sink.node] &&
             graph_[sink.node].scope.is_column();
    });
  }

  bool has_terms(const Sink& sink, Buffer::Holds holds) const {
    return sink.kind == Sink::Kind::Terms && handover_.terms_of(sink.node).holds == holds;
  }

  /// The values of rows can be written from rows of any width, and best from their own.
  int64_t width_for(std::span<const Sink> sinks) const {
    for (const Sink& sink : sinks) {
      if (sink.window.count != kAnyWidth) return sink.window.count;
    }
    const Id last = last_reduction(sinks, [](Scope scope) { return scope.is_local(); });
    return last == kNone ? kAnyWidth : graph_[graph_[last].in[1]].width;
  }

  /// The group that a sink writes, or else the last that is reduced on the way to one.
  Extents unit_for(std::span<const Sink> sinks) const {
    const auto fixed = std::ranges::find_if(sinks, is_unit, &Sink::domain);
    if (fixed != sinks.end()) return fixed->domain.extents;
    const Sink& first = sinks[0];
    const Id last = last_reduction(sinks, [&](Scope scope) {
      const bool has_bands = scope.extents.height == 0 || !has_terms(first, Buffer::Holds::Bands);
      return is_unit(scope) && holds(scope.extents, first.domain.extents) && has_bands;
    });
    return last == kNone ? Extents() : graph_[last].scope.extents;
  }

  bool is_read_from(size_t first_stage, int slot) const {
    return std::ranges::any_of(std::span(built_).subspan(first_stage), [&](const Built& later) {
      return std::ranges::count(later.reads, slot, &Field::index) > 0;
    });
  }

  /// The slots that may be read where a sink of stage `k` has written, if they are the same tensor.
  std::vector<int> read_after(size_t k, const Sink& sink) const {
    std::vector<int> slots;
    for (size_t later = k; later < built_.size(); ++later) {
      for (const auto& [source, slot, window] : built_[later].reads) {
        if (handover_.trace.is_scalar(slot)) continue;
        // A thread reads an element before it writes it, but may write another thread's.
        const bool has_windows = window.whole != kAnyWidth && sink.window.whole != kAnyWidth;
        const bool meets = !has_windows || (window.whole == sink.window.whole &&
                                            window.overlap(sink.window).count != 0);
        if (meets && (later > k || (has_windows && window != sink.window))) slots.push_back(slot);
      }
    }
    return slots;
  }

  void note_uses(size_t k, std::vector<Use>& uses) const {
    const Trace& trace = handover_.trace;
    for (const Field& read : built_[k].reads) uses[read.index].is_read = true;
    for (const Sink& sink : built_[k].sinks) {
      if (!sink.is_effect()) continue;
      Use& use = uses[sink.slot];
      if (sink.kind == Sink::Kind::Flag && !sink.domain.is_scalar()) {
        use.is_raised = true;
      } else if (!sink.domain.is_scalar()) {
        const std::vector<int> endangered = read_after(k, sink);
        use.is_written_early |= !endangered.empty();
        if (std::ranges::count(endangered, sink.slot) == 0) continue;
        fail<ValueError>(trace.label(sink.slot), " would be written before ",
                         trace.has_parts() ? "other parts" : "groups of another shape",
                         " have read it; return its new value instead");
      } else if (is_once(sink)) {
        use.is_written_once = true;
      } else {
        use.is_written_by_items = true;
        use.differs_by_item |=
            sink.kind == Sink::Kind::Value &&
            finer(graph_[sink.node].scope, graph_[sink.condition].scope).per_item;
      }
    }
  }

  void build_numbers(Schedule& schedule) const {
    std::vector<Id> roots = handover_.words;
    for (const Requirement& each : handover_.trace.requirements) {
      roots.insert(roots.end(), {each.condition, each.subject});
      schedule.checks.push_back({each.parameter, graph_[each.subject].type, each.need});
    }
    Graph numbers;
    uint64_t place = 0;
    const auto copy = [&](Id, const Node& node) { return numbers.add(node); };
    for (const Id value : rewrite(graph_, roots, copy)) {
      numbers.add({Op::Store, numbers[value].type, {value, kNone, kNone}, place++});
    }
    schedule.numbers = lower(numbers, [](const Graph& graph, const Node& node) {
      return node.op == Op::Cast && is_plain(cast_spec(graph, node));
    });
  }

  const Graph& graph_;
  Handover handover_;
  /// From the last to the first, until all are there.
  std::vector<Built> built_;
};

/// The arithmetic from the totals to the effects that are written once.
std::string ending_of(const Graph& graph, const std::vector<Sink>& effects) {
  std::vector<Id> roots;
  std::string windows;
  for (const Sink& sink : effects) {
    if (sink.domain.per_item) continue;
    roots.insert(roots.end(), {sink.node, sink.condition});
    windows += text(sink.window.start, " ", sink.window.step, " ", sink.window.count, "\n");
  }
  Graph ending;
  const auto is_total = [&](Id id) { return is_reduction(graph[id].op); };
  const auto copy = [&](Id id, const Node& node) {
    return is_total(id) ? ending.leaf(Op::Load, node.type, node.imm) : ending.add(node);
  };
  return windows + describe(ending, rewrite(graph, roots, copy, is_total));
}

}  // namespace

Schedule make_schedule(std::span<const Output> outputs, int first_result, Variant variant) {
  Trace& trace = Trace::current();
  Schedule schedule;
  schedule.results = store_results(trace, outputs, first_result);
  schedule.uses.resize(first_result + outputs.size());
  for (const auto& [slot, block] : trace.blocks) schedule.uses[slot].block = block;
  for (int slot = 0; slot < first_result; ++slot) schedule.uses[slot].width = trace.width_of(slot);

  std::vector<Sink> effects;
  for (const Effect& effect : trace.effects) {
    const int slot = effect.slot;
    const Scope domain = slot >= first_result ? schedule.results[slot - first_result].domain
                                              : domain_of_assignment(trace, effect);
    const int64_t width = slot >= first_result ? schedule.results[slot - first_result].width
                                               : width_of_assignment(trace, effect);
    effects.push_back({effect.is_flag ? Sink::Kind::Flag : Sink::Kind::Value, kNone, domain, 0,
                       slot, kNone, Window::all(Domain(domain, width).width)});
    schedule.uses[slot].is_written = true;
    if (effect.is_flag || domain.is_scalar()) continue;
    if (domain != Scope::element()) {
      schedule.uses[slot].block = domain.extents;
    } else if (schedule.leader < 0 || slot < schedule.leader) {
      schedule.leader = slot;
    }
  }
  if (trace.has_parts()) lower_parts(trace, effects);
  lower_reductions(trace, variant == Variant::Lockstep);
  for (size_t k = 0; k < effects.size(); ++k) {
    effects[k].node = trace.effects[k].value;
    effects[k].condition = trace.effects[k].condition;
  }
  if (trace.totals > 0 && trace.skip != kNone && trace.graph[trace.skip].scope.per_item) {
    fail<ValueError>("has a total, so it cannot be skipped by a scalar of each tensor");
  }
  schedule.ending = ending_of(trace.graph, effects);

  const bool has_items = variant != Variant::NoItems;
  // An empty list of scalars has no place for a total.
  std::erase_if(effects, [&](const Sink& sink) {
    return !has_items && trace.is_scalar(sink.slot) && trace.types[sink.slot].per_item;
  });
  const bool must_carry =
      variant == Variant::Lockstep ||
      std::ranges::any_of(effects, [&](const Sink& sink) { return is_early(trace, sink); });
  Scheduler scheduler(trace, effects, variant, has_items && must_carry);
  if (has_items && !must_carry && scheduler.reads_too_late()) {
    Scheduler(trace, effects, variant, true).finish(schedule);
  } else {
    scheduler.finish(schedule);
  }
  return schedule;
}

}  // namespace lanewise
