#include "autodiff/derived.h"

#include <algorithm>

#include "autodiff/chain.h"
#include "core/shape.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

using Form = ArgumentType::Form;
using Cache = Kernel::Cache;

/// Where the incoming gradients start among a derived kernel's tensors.
int first_seed_of(const Cache& forward) {
  return static_cast<int>(forward.definition.tensors.size()) + (forward.is_derived() ? 0 : 1);
}

Extents block_of(const Trace& trace, int slot) {
  const auto found = trace.blocks.find(slot);
  return found == trace.blocks.end() ? Extents() : found->second;
}

/// What a parameter has one element for.
Scope scope_of(const Trace& trace, int slot) {
  const ArgumentType& type = trace.types[slot];
  const Extents block = block_of(trace, slot);
  if (type.form == Form::Scalar || (type.repeats == ~0U && block == Extents())) {
    return type.per_item ? Scope::item() : Scope::call();
  }
  // Along the axes that blocks cut, one element is one block and no broadcast.
  const uint32_t cut = block == Extents() ? 0 : block.height == 0 ? 1 : 3;
  return Scope::group(block.with_whole(type.repeats & ~cut),
                      type.per_item || !trace.signature.is_list);
}

std::vector<Id> totals_in(const Graph& graph) {
  std::vector<Id> totals;
  for (Id id = 0; id < graph.size(); ++id) {
    if (is_reduction(graph[id].op) && graph[id].scope == Scope::call()) totals.push_back(id);
  }
  return totals;
}

/// Marks the nodes on which an item's own values, terms or results depend.
std::vector<bool> used_by_items(const Graph& graph, std::span<const Output> outputs) {
  std::vector<Id> roots;
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].scope.per_item) roots.push_back(id);
    if (is_reduction(graph[id].op)) roots.push_back(graph[id].in[0]);
  }
  for (const Output& each : outputs) {
    if (each.value.present() && each.domain.scope.per_item) roots.push_back(each.value.node());
  }
  return graph.needed_by(roots);
}

/// An incoming gradient has one element for each of its result's.
Value seed_for(Trace& trace, int slot, Domain of_result) {
  const Scope domain = of_result.scope;
  const ArgumentType& type = trace.types[slot];
  if (type.form == Form::Absent) return {};
  if (!is_float(type.dtype))
    fail<TypeError>(trace.label(slot), " has dtype ", type.dtype, ", but must be a float");
  if (domain.is_scalar() ? type.form != Form::Scalar || (type.per_item && !domain.per_item)
                         : type.form < Form::Scalar) {
    fail<ValueError>(trace.label(slot), " must have the shape of its result");
  }
  const auto [width, height, outer] = domain.extents;
  const Extents block{width, height == Extents::kWhole ? uint8_t{0} : height};
  if (type.form != Form::Scalar && block != Extents()) {
    trace.blocks[slot] = block;
    trace.widths_of_blocks[slot] = of_result.width;
  }
  return trace.argument(slot, block);
}

std::vector<Output> differentiate(Cache& forward, const std::vector<bool>& wanted, size_t results,
                                  int first_scalar) {
  Trace& trace = Trace::current();
  const std::vector<Output> outputs = add_formula(forward, first_scalar, false);
  if (outputs.size() != results) {
    fail<ValueError>("has ", results, " gradients, but the kernel has ", outputs.size(),
                     " results");
  }

  std::vector<int> slots;
  std::vector<Id> sources;
  bool has_groups = std::ranges::any_of(outputs, [&](const Output& each) {
    return each.domain.scope.level == Level::Group ||
           (each.value.present() && trace.graph[each.value.node()].is_grouped);
  });
  const auto has_gradient = [&](int slot) {
    return trace.types[slot].form >= Form::Scalar && is_float(trace.types[slot].dtype);
  };
  for (int parameter = 0; std::cmp_less(parameter, wanted.size()); ++parameter) {
    if (!wanted[parameter]) continue;
    const int slot =
        slots.emplace_back(slot_of(parameter, forward.definition.tensors.size(), first_scalar));
    if (!has_gradient(slot)) continue;
    sources.push_back(trace.stored(slot, block_of(trace, slot)));
    has_groups |= scope_of(trace, slot).level == Level::Group;
  }

  // A total may vary with the other items' inputs, even if it does not with this one's.
  const std::vector<Id> totals =
      trace.signature.is_list ? totals_in(trace.graph) : std::vector<Id>();
  sources.insert(sources.end(), totals.begin(), totals.end());
  Chain chain(sources, has_groups);
  // A backward kernel has dropped what this item did not need, so it cannot show what others do.
  if (forward.is_derived()) {
    const std::vector<bool> used = used_by_items(trace.graph, outputs);
    for (const Id total : totals) {
      if (used[total]) chain.expect(total);
    }
  }
  bool is_used = false;
  for (int slot = first_seed_of(forward); const auto& [value, domain, like] : outputs) {
    const Value seed = seed_for(trace, slot, domain);
    if (value.present()) chain.add(value.node(), domain, seed);
    // A gap in a list of gradients: this item's result was not used, but another's was.
    if (value.present() && !seed.present() && trace.types[slot].per_item)
      chain.expect(value.node());
    is_used |= seed.present();
    ++slot;
  }
  chain.run();

  std::vector<Output> gradients;
  for (auto source = sources.begin(); const int slot : slots) {
    const ArgumentType& type = trace.types[slot];
    if (!has_gradient(slot)) {
      gradients.push_back({{}, Domain(), slot});
      continue;
    }
    const Scope scope = scope_of(trace, slot);
    const DType sum_type = scope.is_scalar() && type.dtype != DType::Float64
                               ? accumulator()
                               : compute_type(type.dtype);
    // An item none of whose results was used has no gradient, unless it has a part in a total.
    const bool is_owed = is_used || !type.per_item;
    const bool is_due =
        is_owed && (scope.is_column() || (trace.signature.is_list && !scope.per_item));
    const Domain domain{scope, trace.width_of(slot)};
    Value gradient = chain.gradient(*source++, domain, sum_type, is_due);
    if (gradient.present() || is_owed)
      gradient = cast(gradient.present() ? gradient : Value(0.0), type.dtype);
    gradients.push_back({gradient, domain, slot});
  }
  return gradients;
}

std::vector<Id> leaves_of(const Graph& graph, int parameter) {
  std::vector<Id> leaves;
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::Argument && std::cmp_equal(graph[id].imm, parameter))
      leaves.push_back(id);
  }
  return leaves;
}

/// Whether a float result is made from the bits of a value that varies.
bool uses_bits(const Recording& recording, const std::vector<std::optional<DType>>& varies) {
  const Graph& graph = recording.graph;
  std::vector<Id> roots;
  for (const Recording::Result& result : recording.results) {
    if (is_float(result.type.dtype)) roots.push_back(result.node);
  }
  const std::vector<bool> needed = graph.needed_by(roots, [&](Id id) {
    return graph[id].type == DType::Bool || (graph[id].op == Op::Mul && graph[id].imm == kDetached);
  });
  return std::ranges::any_of(recording.reinterpreted, [&](std::pair<Id, Id> noted) {
    return varies[noted.first] && needed[noted.second] && !varies[noted.second];
  });
}

void refuse_lost_gradients(const Recording& recording, const std::vector<bool>& wanted,
                           const Arguments& arguments) {
  for (int parameter = 0; std::cmp_less(parameter, wanted.size()); ++parameter) {
    if (!wanted[parameter]) continue;
    const auto refuse = [&](const auto&... why) {
      arguments.fail<ValueError>(arguments.name(parameter), " requires grad, but ", why...);
    };
    const auto varies = varying_with(recording.graph, leaves_of(recording.graph, parameter));
    if (std::ranges::count(recording.effects, parameter, &Effect::slot) > 0) {
      refuse("is assigned to; return its new value instead, or use no_grad");
    }
    for (const Effect& effect : recording.effects) {
      if (!varies[effect.value]) continue;
      refuse("its gradient would be lost in ", arguments.name(effect.slot),
             ", which is assigned to; return that value, or pass it through lanewise.detach");
    }
    if (uses_bits(recording, varies)) {
      refuse(
          "its gradient would be lost in bitcast or split_words; pass their argument through "
          "lanewise.detach");
    }
  }
}

/// Traces the backward pass as if every float result had a gradient.
Needs find_needs(Cache& backward, const Batch& batch, const Arguments& arguments) {
  const size_t tensors = arguments.kernel().tensors.size();
  const auto first_scalar = static_cast<int>(backward.definition.tensors.size());
  Signature signature = batch.signature;
  signature.is_list = arguments.is_list();
  signature.types.resize(skip_slot(arguments.kernel()));
  signature.types.insert(signature.types.begin() + static_cast<ptrdiff_t>(tensors),
                         first_scalar - tensors, ArgumentType());
  for (size_t slot = first_scalar - batch.schedule->results.size();
       const Result& result : batch.schedule->results) {
    const Form form = result.domain.is_scalar() ? Form::Scalar : Form::Tensor;
    if (result.is_present && is_float(result.dtype)) signature.types[slot] = {form, result.dtype};
    ++slot;
  }

  Trace trace(backward.definition.name, signature,
              [](int slot) { return text("argument ", slot); });
  const Graph& graph = trace.graph;
  std::vector<Id> roots;
  for (const Output& output : backward.derive(first_scalar)) {
    if (output.value.present()) roots.push_back(output.value.node());
  }
  // An item adds to a total that only other items may need.
  if (arguments.is_list()) std::ranges::copy(totals_in(graph), std::back_inserter(roots));
  const std::vector<bool> needed = graph.needed_by(roots);
  const auto is_needed = [&](Id id) { return needed[id]; };
  Needs needs;
  for (int parameter = 0; parameter < skip_slot(arguments.kernel()); ++parameter) {
    needs.values.push_back(std::ranges::any_of(
        leaves_of(graph, slot_of(parameter, tensors, first_scalar)), is_needed));
  }
  for (Id id = 0; id < graph.size(); ++id)
    needs.layout |= needed[id] && graph[id].op == Op::IndexLow;
  return needs;
}

/// Memory order would match the backward pass's tensors too, and a framework that saves one, or
/// traces with a stand-in, may give it another.
void refuse_other_shapes(const Plan::State& forward) {
  const Arguments& arguments = forward.arguments();
  for (size_t position = 0; position < arguments.items(); ++position) {
    const Batch* const batch = forward.batch_of(position);
    if (batch == nullptr) continue;
    const Item item = forward.item(position);
    const int slot = item.reshaped_slot(arguments, *batch->schedule);
    if (slot < 0) continue;
    arguments.fail<ValueError>(arguments.label(slot, position), " has shape ",
                               shape_of(arguments.entry(slot, position).view), ", but ",
                               arguments.label(item.slots()[0], position), " has shape ",
                               item.shape.span(), ", and gradients need one shape");
  }
}

}  // namespace

Kernel backward_of(const Kernel& forward, size_t results, const std::vector<bool>& wanted) {
  Cache& parent = *forward.cache();
  const auto* const cache = find_or_make(parent.backwards, {results, wanted}, [&] {
    Definition definition{parent.definition.name + "_backward",
                          parent.definition.tensors,
                          parent.definition.scalars,
                          {},
                          parent.definition.broadcasts && !parent.definition.by_size};
    if (!parent.is_derived()) definition.tensors.emplace_back("layout");
    for (size_t k = 0; k < results; ++k)
      definition.tensors.push_back(results == 1 ? "gradient" : text("gradient ", k));
    auto made = std::make_unique<Cache>(std::move(definition));
    made->root = parent.root;
    made->derive = [&parent, wanted, results](int first_scalar) {
      return differentiate(parent, wanted, results, first_scalar);
    };
    return made;
  });
  // The root owns all that is derived from it, and a copy of this keeps the root.
  return Kernel(std::shared_ptr<Cache>(forward.cache(), cache->get()));
}

Needs needs_of(const Kernel& backward, const std::vector<bool>& wanted,
               const Plan::State& forward) {
  const Arguments& arguments = forward.arguments();
  if (arguments.kernel().by_size) refuse_other_shapes(forward);
  Cache& cache = *backward.cache();
  const bool is_first_order = std::cmp_equal(cache.inputs(), arguments.kernel().tensors.size());
  Needs all{std::vector<bool>(wanted.size())};
  for (const Batch& batch : forward.batches()) {
    const Needs* const own =
        find_or_make(cache.needs, {batch.schedule.get(), arguments.is_list()}, [&] {
          if (is_first_order) refuse_lost_gradients(*batch.recording, wanted, arguments);
          return find_needs(cache, batch, arguments);
        });
    for (size_t k = 0; k < wanted.size(); ++k) all.values[k] = all.values[k] || own->values[k];
    all.layout |= own->layout && is_first_order;
  }
  return all;
}

}  // namespace lanewise
