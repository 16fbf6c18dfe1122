// sum and its kin, on a kernel's values and on tensors; and what else a body says of its axes.
#include "ops/reductions.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "autograd.h"
#include "callable.h"
#include "formula.h"
#include "launch.h"
#include "module.h"
#include "naming.h"
#include "reductions.h"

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

std::vector<Value> values_in(nb::handle sequence) {
  std::vector<Value> values;
  for (const nb::handle each : sequence) values.push_back(to_value(each));
  return values;
}

int to_axis(int64_t axis) {
  if (!std::in_range<int>(axis)) throw ValueError(text("there is no axis ", axis));
  return static_cast<int>(axis);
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

class PythonReduction : public Callable {
 public:
  explicit PythonReduction(const ops::Reduction& reduction)
      : Callable(reduction.name,
                 {{"x", {}},
                  {"per_tensor", nb::bool_(false)},
                  {"axis", nb::none()},
                  {"dim", nb::none()},
                  {"block", nb::none()},
                  {"out", nb::none()}},
                 2, "positional arguments", "others"),
        reduction(reduction) {}

  nb::object call(nb::handle self, std::span<const nb::handle> objects) const override {
    const nb::handle x = objects[0];
    const nb::handle out = objects[5];
    const ops::Reduction::Span span = span_of(objects[1], objects[2], objects[3], objects[4]);
    if (is_traced({&x, 1})) {
      refuse_out(name(), out);
      return nb::cast(reduction(to_value(x), span));
    }
    if (to_scalar(x)) fail("x is a ", nb::inst_name(x).c_str(), ", but must be a tensor");
    const KernelCall call{reduction.kernel(span), {&x, 1}, out, Py_None, nullptr, objects.first(5)};
    std::optional<nb::object> result = turn_to_pytorch(self, call);
    return result ? *result : launch(call.kernel, call.arguments, out, Py_None);
  }

  Formula formula(const nb::dict& choices) const {
    const auto span =
        span_of(choices["per_tensor"], choices["axis"], choices["dim"], choices["block"]);
    return {nb::find(this), reduction.kernel(span), choices};
  }

  const ops::Reduction& reduction;

 private:
  ops::Reduction::Span span_of(nb::handle per_tensor, nb::handle axis, nb::handle dim,
                               nb::handle block) const {
    bool is_per_tensor = false;
    if (!nb::try_cast(per_tensor, is_per_tensor)) {
      fail("per_tensor is ", nb::repr(per_tensor).c_str(),
           ", but must be True or False; an axis goes by keyword");
    }
    return naming([&] { return to_span(is_per_tensor, axis, dim, block); }, name(), ": ");
  }
};

}  // namespace

Group to_block(nb::handle block) {
  const std::vector<int64_t> sides = integers_in(block, "block");
  if (sides.size() == 2) return Group::block(sides[0], sides[1]);
  if (sides.size() == 1) return Group::block(sides[0]);
  throw ValueError(text("block has ", sides.size(), " sides, but must have one or two"));
}

void bind_reductions(nb::module_& module) {
  nb::class_<PythonReduction, Callable>(module, "Reduction")
      .def("__init__",
           [](PythonReduction* self, std::string_view name) {
             const auto found = std::ranges::find(ops::kReductions, name, &ops::Reduction::name);
             if (found == ops::kReductions.end())
               throw ValueError(text("no reduction is called ", name));
             new (self) PythonReduction(*found);
           })
      .def("_formula", &PythonReduction::formula)
      .def_prop_ro("_doc", [](const PythonReduction& self) { return self.reduction.doc; });
  module.def(
      "per_block",
      [](nb::handle x, nb::handle block) {
        refuse_outside_body("per_block");
        return per_block(to_value(x), naming([&] { return to_block(block); }, "per_block: "));
      },
      "x"_a.none(), "block"_a,
      "In a kernel: reads a tensor parameter that has one element for each block.");
  module.def(
      "split",
      [](nb::handle x, nb::handle parts, bool interleaved) {
        refuse_outside_body("split");
        if (is_sequence(parts))
          return nb::tuple(nb::cast(split(to_value(x), values_in(parts), interleaved)));
        const int64_t count = naming([&] { return integers_in(parts, "parts")[0]; }, "split: ");
        return nb::tuple(nb::cast(split(to_value(x), count, interleaved)));
      },
      "x"_a.none(), "parts"_a, "interleaved"_a = false,
      "In a kernel: parts of the last axis. `parts` is their number, or a list of their widths.");
  module.def(
      "concat",
      [](nb::handle parts, bool interleaved) {
        refuse_outside_body("concat");
        if (!is_sequence(parts))
          throw TypeError("concat: parts must be a list or a tuple of values");
        return concat(values_in(parts), interleaved);
      },
      "parts"_a, "interleaved"_a = false, "In a kernel: joins values along the last axis.");
  module.def(
      "index",
      [](int64_t axis) {
        refuse_outside_body("index");
        return index(naming([&] { return to_axis(axis); }, "index: "));
      },
      "axis"_a, "In a kernel: the element's logical index along an axis, as int64.");
}

}  // namespace lanewise
