// sum and its kin: on a kernel's values, and on tensors.
#include "ops/reductions.h"

#include <nanobind/stl/vector.h>

#include "autograd.h"
#include "launch.h"
#include "module.h"
#include "naming.h"

namespace lanewise {
namespace {

using namespace nb::literals;

/// An integer, or a tuple or list of them.
std::vector<int64_t> integers_in(nb::handle object, std::string_view keyword) {
  std::vector<int64_t> integers;
  for (const nb::handle each : is_sequence(object) ? nb::tuple(object) : nb::make_tuple(object)) {
    if (PyBool_Check(each.ptr()) || nb::isinstance<Value>(each) ||
        !nb::try_cast(each, integers.emplace_back())) {
      throw TypeError(text(keyword, " is ", nb::repr(object).c_str(),
                           ", but must be a constant integer or a tuple of them"));
    }
  }
  return integers;
}

int to_axis(int64_t axis) {
  if (!std::in_range<int>(axis)) throw ValueError(text("there is no axis ", axis));
  return static_cast<int>(axis);
}

Group to_block(nb::handle block) {
  const std::vector<int64_t> sides = integers_in(block, "block");
  if (sides.size() == 2) return Group::block(sides[0], sides[1]);
  if (sides.size() == 1) return Group::block(sides[0]);
  throw ValueError(text("block has ", sides.size(), " sides, but must have one or two"));
}

ops::Reduction::Span to_span(bool per_tensor, nb::handle axis, nb::handle dim, nb::handle block) {
  const int given =
      static_cast<int>(per_tensor) + !axis.is_none() + !dim.is_none() + !block.is_none();
  if (given > 1) throw TypeError("takes only one of per_tensor, axis, dim and block");
  if (!block.is_none()) return to_block(block);
  if (axis.is_none() && dim.is_none()) return per_tensor ? Over::Tensor : Over::All;
  std::vector<int> axes;
  for (const int64_t each : dim.is_none() ? integers_in(axis, "axis") : integers_in(dim, "dim"))
    axes.push_back(to_axis(each));
  return Group::axes(axes);
}

void bind_reduction(nb::module_& module, const ops::Reduction& reduction) {
  const auto call = [&reduction](nb::handle x, bool per_tensor, nb::handle axis, nb::handle dim,
                                 nb::handle block, nb::handle out) {
    const auto span =
        naming([&] { return to_span(per_tensor, axis, dim, block); }, reduction.name, ": ");
    if (is_traced({&x, 1})) {
      refuse_out(reduction.name, out);
      return nb::cast(reduction(to_value(x), span));
    }
    if (to_scalar(x))
      throw TypeError(
          text(reduction.name, ": x is a ", nb::inst_name(x).c_str(), ", but must be a tensor"));
    const KernelCall on_tensors{reduction.kernel(span), {&x, 1}, out, Py_None};
    std::optional<nb::object> result = turn_to_pytorch(Py_None, on_tensors);
    return result ? *result : launch(on_tensors.kernel, on_tensors.arguments, out, Py_None);
  };
  module.def(reduction.name, call, "x"_a.none(), "per_tensor"_a = false, nb::kw_only(),
             "axis"_a = nb::none(), "dim"_a = nb::none(), "block"_a = nb::none(),
             "out"_a = nb::none(),
             text(reduction.doc,
                  ": over all elements, over each tensor, along an axis (which stays, with size "
                  "1), or by blocks.")
                 .c_str());
}

}  // namespace

void bind_reductions(nb::module_& module) {
  for (const ops::Reduction& reduction : ops::kReductions) bind_reduction(module, reduction);
  module.def(
      "per_block",
      [](nb::handle x, nb::handle block) {
        refuse_outside_body("per_block");
        return per_block(to_value(x), naming([&] { return to_block(block); }, "per_block: "));
      },
      "x"_a.none(), "block"_a,
      "In a kernel: reads a tensor parameter that has one element for each block.");
  module.def(
      "index",
      [](int64_t axis) {
        refuse_outside_body("index");
        return index(naming([&] { return to_axis(axis); }, "index: "));
      },
      "axis"_a, "In a kernel: the element's logical index along an axis, as int64.");
}

}  // namespace lanewise
