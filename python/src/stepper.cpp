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
         nb::handle grad_norm, nb::handle skipped, bool stochastic, uint64_t seed,
         bool master_weights, nb::handle shards) {
  Caller caller(Caller::Gradients::Ignored);
  const Tensors flag = caller.tensors(skipped);
  std::vector<Argument> arguments = tensors.lend(caller, flag ? flag[0].device : Device());
  if (arguments.size() < kPrecisionLists) throw ValueError("a step has too few lists");
  const auto added = std::span(arguments).last(kPrecisionLists);
  StepOptions options{
      max_grad_norm,
      caller.tensors(scale),
      caller.tensors(found_inf),
      caller.tensors(grad_norm),
      flag,
      tensors.group_sizes(),
      {},
      &caller,
      {{}, stochastic ? Rounding::Stochastic : Rounding::NearestEven, seed, master_weights},
      {added[0].tensors(), added[1].tensors(), added[2].tensors()}};
  if (!shards.is_none()) {
    options.shards = {[shards](const Tensor& sums) { shards.attr("all_reduce")(owner_of(sums)); },
                      caller.tensors(shards.attr("weights")),
                      caller.tensors(shards.attr("offsets"))};
  }
  arguments.resize(arguments.size() - added.size());
  for (const nb::handle values : hyperparameters) arguments.push_back(caller.scalars(values));
  step(arguments, options);
  tensors.raise_versions();
}

/// By name: the rule, and its hyperparameters' defaults.
nb::dict built_in_rules() {
  nb::dict rules;
  for (const Recipe& recipe :
       {AdamOptions().recipe(false), AdamOptions().recipe(true), SGDOptions().recipe(),
        ASGDOptions().recipe(), AdagradOptions().recipe(), RMSpropOptions().recipe(),
        AdadeltaOptions().recipe(), RpropOptions().recipe(), AdamaxOptions().recipe(),
        NAdamOptions().recipe(), RAdamOptions().recipe(), LionOptions().recipe(),
        LAMBOptions().recipe(), FusedAdamOptions().recipe()}) {
    nb::dict defaults;
    const Definition& kernel = recipe.rule->kernel.definition();
    for (size_t k = 0;
         const std::string& name : std::span(kernel.scalars).subspan(recipe.rule->scalar_states)) {
      const Scalar value = recipe.hyperparameters[k++].scalars()[0];
      defaults[name.c_str()] = value.dtype == DType::Bool
                                   ? nb::cast(value.bits != 0)
                                   : nb::cast(std::bit_cast<double>(value.bits));
    }
    rules[kernel.name.c_str()] = nb::make_tuple(Rule(*recipe.rule), defaults);
  }
  return rules;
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
  module.def("built_in_rules", built_in_rules);

  const nb::class_<StepTensors> base(module, "StepTensors");
  nb::class_<Lists, StepTensors>(module, "Lists")
      .def(nb::init<std::vector<std::vector<nb::object>>, std::vector<size_t>>(), "lists"_a,
           "group_sizes"_a);
  nb::class_<Walk, StepTensors>(module, "Walk")
      .def(nb::init<nb::list, nb::dict>(), "groups"_a, "state"_a);
  nb::class_<FusedStep>(module, "Stepper")
      .def(nb::init<const Rule&>(), "rule"_a)
      .def("run", run, "tensors"_a, "hyperparameters"_a, "max_grad_norm"_a.none(), "scale"_a.none(),
           "found_inf"_a.none(), "grad_norm"_a.none(), "skipped"_a.none(), "stochastic"_a = false,
           "seed"_a = 0, "master_weights"_a = false, "shards"_a = nb::none());
}

}  // namespace lanewise
