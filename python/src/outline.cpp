// What the planner makes of a call whose tensors are only described, for a compiler's trace.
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

/// How to make one new tensor in terms of the call's own sizes, which may be symbols.
nb::dict recipe_for(const Plan& plan, size_t result, size_t item) {
  const Arguments& arguments = plan.state().arguments();
  const Result& own = plan.state().batch_of(item)->schedule->results[result];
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
    // The size of a group along each dimension, or zero for all of it.
    nb::list sides;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      const int shift = own.domain.extents.along(axis);
      sides.append(shift == Extents::kWhole ? 0 : int64_t{1} << shift);
    }
    recipe["sides"] = sides;
  }
  return recipe;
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
      .def("recipe", recipe_for, "result"_a, "item"_a);
  module.def("outline", outline, "formula"_a, "arguments"_a, "out"_a, "skip_if"_a.none());
}

}  // namespace lanewise
