// What the planner makes of a call whose tensors are only described, for a compiler's trace and
// for sharded tensors.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "described.h"
#include "formula.h"
#include "launch.h"
#include "plan/planner.h"

namespace lanewise {
namespace {

using namespace nb::literals;

Plan outline(const Formula& formula, const std::vector<nb::handle>& arguments,
             const std::vector<nb::handle>& out, nb::handle skip_if) {
  Caller caller;
  const std::vector<Argument> lent = lend_arguments(caller, formula.kernel.definition(), arguments);
  std::vector<Tensors> places;
  places.reserve(out.size());
  for (const nb::handle place : out) places.push_back(caller.tensors(place));
  Plan plan;
  with_body_errors([&] {
    plan.state().outline(formula.kernel, {lent, places, caller.tensors(skip_if)});
  });
  return plan;
}

/// The dimensions of a shape, from the outermost in the memory of `view`.
std::vector<int> order_of(const Dimensions& shape, const View& view) {
  const Order inward = memory_order(shape, &view);
  return {inward.rend() - shape.rank(), inward.rend()};
}

/// The largest size of the groups along each dimension, or zero for all of it.
nb::list sides_of(std::span<const Extents> groups, int rank) {
  nb::list sides;
  for (int axis = rank - 1; axis >= 0; --axis) {
    int shift = 0;
    for (const Extents& group : groups) shift = std::max(shift, group.along(axis));
    sides.append(shift == Extents::kWhole ? 0 : int64_t{1} << shift);
  }
  return sides;
}

/// How to make one new tensor in terms of the call's own sizes, which may be symbols.
nb::dict recipe_for(const Plan& plan, size_t result, size_t item) {
  const Arguments& arguments = plan.state().arguments();
  // Empty lists have no items, but may have totals.
  const Batch& batch =
      arguments.items() == 0 ? plan.state().batches()[0] : *plan.state().batch_of(item);
  const Result& own = batch.schedule->results[result];
  nb::dict recipe;
  if (own.same_as >= 0) recipe["same_as"] = own.same_as;
  if (own.same_as >= 0 || !own.is_present) return recipe;
  const View view = arguments[arguments.first_result() + static_cast<int>(result)][item].view;
  recipe["dtype"] = name(view.dtype);
  recipe["order"] = order_of(Dimensions(shape_of(view)), view);
  if (own.like >= 0) {
    recipe["like"] = own.like;
  } else if (own.domain.is_scalar()) {
    recipe["shape"] = to_tuple(shape_of(view));
  } else {
    recipe["sides"] = sides_of({&own.domain.extents, 1}, view.rank);
    if (own.width != kAnyWidth) recipe["width"] = own.width;
  }
  return recipe;
}

/// What ties an item's elements to each other or to their places, and so to the whole tensor.
nb::dict ties_of(const Plan& plan, const Formula& formula, size_t item) {
  const Plan::State& state = plan.state();
  const Definition& definition = formula.kernel.definition();
  Trace trace(definition.name, state.batch_of(item)->signature,
              [&](int slot) { return state.arguments().label(slot, item); });
  add_formula(*formula.kernel.cache(), static_cast<int>(definition.tensors.size()), true);

  const int rank = state.item(item).shape.rank();
  std::vector<Extents> groups{Extents()};
  for (const auto& [slot, block] : trace.blocks) groups.push_back(block);
  if (trace.has_parts()) groups.push_back(Extents::row());
  bool has_total = false;
  bool has_place = false;
  nb::list indexed;
  for (Id id = 0; id < trace.graph.size(); ++id) {
    const Node& node = trace.graph[id];
    if (is_reduction(node.op)) {
      has_total |= node.scope.is_scalar();
      groups.push_back(node.scope.extents);
    } else if (node.op == Op::Index && node.imm != kLinear) {
      indexed.append(rank - 1 - static_cast<int>(node.imm));
    } else {
      has_place |= node.op == Op::Index || node.op == Op::IndexLow || node.op == Op::IndexHigh;
    }
  }
  nb::dict ties;
  ties["total"] = has_total;
  ties["place"] = has_place;
  ties["indexed"] = indexed;
  ties["sides"] = sides_of(groups, rank);
  return ties;
}

}  // namespace

void bind_outline(nb::module_& module) {
  nb::class_<Described>(module, "Described")
      .def(
          "__init__",
          [](Described* self, Shape shape, Shape strides, nb::handle dtype) {
            new (self) Described{std::move(shape), std::move(strides), to_dtype(dtype), {}};
          },
          "shape"_a, "strides"_a, "dtype"_a);
  nb::class_<Plan>(module, "Outline")
      .def_prop_ro("items", [](const Plan& self) { return self.state().arguments().items(); })
      .def_prop_ro("results", &Plan::results)
      .def("is_list", &Plan::is_list, "result"_a)
      .def("writes", &Plan::writes, "parameter"_a)
      .def(
          "inputs",
          [](const Plan& self, size_t item) {
            return std::vector(self.state().item(item).slots());
          },
          "item"_a)
      .def(
          "leader_order",
          [](const Plan& self, size_t item) {
            return order_of(self.state().item(item).shape, self.state().leader(item));
          },
          "item"_a)
      .def(
          "has_parts",
          [](const Plan& self, size_t item) {
            return self.state().batch_of(item)->signature.width != kAnyWidth;
          },
          "item"_a)
      .def(
          "reshaped_slot",
          [](const Plan& self, size_t item) {
            const Plan::State& state = self.state();
            return state.item(item).reshaped_slot(state.arguments(),
                                                  *state.batch_of(item)->schedule);
          },
          "item"_a)
      .def("ties", ties_of, "formula"_a, "item"_a)
      .def("recipe", recipe_for, "result"_a, "item"_a);
  module.def("outline", outline, "formula"_a, "arguments"_a, "out"_a, "skip_if"_a.none());
}

}  // namespace lanewise
