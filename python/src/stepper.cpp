// The fused step for PyTorch's optimizers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "lanewise/optim.h"
#include "module.h"
#include "step_tensors.h"

namespace lanewise {
namespace {

using namespace nb::literals;

/// Each hyperparameter has a value for each group.
void run(FusedStep& step, StepTensors& tensors, const nb::list& hyperparameters,
         std::optional<double> max_grad_norm, nb::handle scale, nb::handle found_inf,
         nb::handle grad_norm, nb::handle skipped) {
  Caller caller(Caller::Gradients::Ignored);
  const Tensors flag = caller.tensors(skipped);
  std::vector<Argument> arguments = tensors.lend(caller, flag ? flag[0].device : Device());
  for (const nb::handle values : hyperparameters) arguments.push_back(caller.scalars(values));
  step(arguments, {max_grad_norm,
                   caller.tensors(scale),
                   caller.tensors(found_inf),
                   caller.tensors(grad_norm),
                   flag,
                   tensors.group_sizes(),
                   {},
                   &caller});
  tensors.raise_versions();
}

}  // namespace

void bind_stepper(nb::module_& module) {
  nb::class_<Rule>(module, "Rule")
      .def_prop_ro("tensor_states",
                   [](const Rule& rule) {
                     const std::vector<std::string>& names = rule.kernel.definition().tensors;
                     return std::vector(names.begin() + 2, names.end());
                   })
      .def_prop_ro("scalar_states", [](const Rule& rule) {
        const std::vector<std::string>& names = rule.kernel.definition().scalars;
        return std::vector(names.begin(),
                           names.begin() + static_cast<ptrdiff_t>(rule.scalar_states));
      });
  module.def("adam_rule", adam_rule);
  module.def("adamw_rule", adamw_rule);

  const nb::class_<StepTensors> base(module, "StepTensors");
  nb::class_<Lists, StepTensors>(module, "Lists")
      .def(nb::init<std::vector<std::vector<nb::object>>, std::vector<size_t>>(), "lists"_a,
           "group_sizes"_a);
  nb::class_<Walk, StepTensors>(module, "Walk")
      .def(nb::init<nb::list, nb::dict>(), "groups"_a, "state"_a);
  nb::class_<FusedStep>(module, "Stepper")
      .def(nb::init<const Rule&>(), "rule"_a)
      .def("run", run, "tensors"_a, "hyperparameters"_a, "max_grad_norm"_a.none(), "scale"_a.none(),
           "found_inf"_a.none(), "grad_norm"_a.none(), "skipped"_a.none());
}

}  // namespace lanewise
