// The fused step for PyTorch's optimizers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "lanewise/optim.h"
#include "module.h"
#include "optim/matrix_rules.h"
#include "optim/state.h"
#include "step_tensors.h"

namespace lanewise {
namespace {

using namespace nb::literals;

/// Takes a step through all its checks, and launches nothing.
class Rehearsal : public Host {
 public:
  explicit Rehearsal(Caller& caller) : caller_(caller) {}

  Tensor allocate(const View& wanted) override { return caller_.allocate(wanted); }
  void run(Plan& /*plan*/, Stream /*stream*/) override {}

 private:
  Caller& caller_;
};

/// Each hyperparameter has a value for each group. The other arguments are StepOptions'.
void run(FusedStep& step, StepTensors& tensors, const nb::list& hyperparameters,
         const Precision& precision, std::optional<double> max_grad_norm, nb::handle scale,
         nb::handle found_inf, nb::handle grad_norm, nb::handle skipped, nb::handle skipped_steps,
         nb::handle shards, bool only_checks, bool is_checked, nb::handle before_update,
         nb::handle before_finish) {
  Caller caller(Caller::Gradients::Ignored);
  Rehearsal rehearsal(caller);
  const Tensors flag = caller.tensors(skipped);
  std::vector<Argument> arguments = tensors.lend(caller, flag ? flag[0].device : Device());
  StepOptions options{.max_grad_norm = max_grad_norm,
                      .scale = caller.tensors(scale),
                      .found_inf = caller.tensors(found_inf),
                      .grad_norm = caller.tensors(grad_norm),
                      .skipped = flag,
                      .groups = tensors.group_sizes(),
                      .host = only_checks ? static_cast<Host*>(&rehearsal) : &caller,
                      .precision = precision,
                      .precision_state = take_precision_state(step.rule(), arguments),
                      .skipped_steps = caller.tensors(skipped_steps),
                      .is_checked = is_checked};
  if (!only_checks && !before_update.is_none()) options.before_update = [=] { before_update(); };
  if (!only_checks && !before_finish.is_none()) options.before_finish = [=] { before_finish(); };
  if (!shards.is_none()) {
    const auto all_reduce = [shards, only_checks](const Tensor& sums) {
      if (!only_checks) shards.attr("all_reduce")(owner_of(sums));
    };
    options.shards = {all_reduce, caller.tensors(shards.attr("weights")),
                      caller.tensors(shards.attr("offsets"))};
  }
  for (const nb::handle values : hyperparameters) arguments.push_back(caller.scalars(values));
  step(arguments, options);
  if (!only_checks) tensors.raise_versions();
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

template <Kernel CodedStorage::*kKernel>
void convert(const StateList& list, nb::handle values, nb::handle codes, nb::handle scales) {
  if (list.coding == nullptr) throw nb::value_error("this state has no codes");
  Caller caller(Caller::Gradients::Ignored);
  (list.coding->*kKernel)({caller.tensors(values), caller.tensors(codes), caller.tensors(scales)},
                          {.host = &caller});
}

void bind_state(nb::module_& module) {
  using Kind = Rule::State::Kind;
  nb::enum_<Kind>(module, "StateKind")
      .value("unknown", Kind::Unknown)
      .value("average", Kind::Average)
      .value("average_of_squares", Kind::AverageOfSquares)
      .value("other", Kind::Other);
  nb::class_<Precision>(module, "Precision")
      .def(
          "__init__",
          [](Precision* self, nb::handle state_dtype, std::string_view rounding, uint64_t seed,
             bool master_weights, std::optional<int> state_bits) {
            new (self) Precision{
                state_dtype.is_none() ? std::nullopt : std::optional(to_dtype(state_dtype)),
                parse_rounding(rounding), seed, master_weights, state_bits};
          },
          "state_dtype"_a = nb::none(), "rounding"_a = "nearest_even", "seed"_a = 0,
          "master_weights"_a = false, "state_bits"_a = nb::none());
  nb::class_<StateList>(module, "StateList")
      // One object for every parameter's state, so that a step knows a key by its address.
      .def_prop_ro("name",
                   [](const StateList& list) {
                     return nb::steal<nb::str>(PyUnicode_InternFromString(list.name.c_str()));
                   })
      .def_ro("first", &StateList::first)
      .def_ro("needs", &StateList::needs)
      .def_prop_ro("is_scalar", &StateList::is_scalar)
      .def_prop_ro("is_factor", &StateList::is_factor)
      .def_prop_ro("is_master", [](const StateList& list) { return list.storage != nullptr; })
      .def_prop_ro("is_the_rules", &StateList::is_the_rules)
      .def_prop_ro("starts_as_parameter", &StateList::starts_as_parameter)
      .def_prop_ro("may_hold_squares", &StateList::may_hold_squares)
      .def_prop_ro("is_coded", &StateList::is_coded)
      .def_ro("stands_for", &StateList::stands_for)
      .def("suits_rank", &StateList::suits_rank, "rank"_a, "precision"_a)
      .def("shape_for", &StateList::shape_for, "param"_a)
      .def("encode", convert<&CodedStorage::encode>, "values"_a, "codes"_a, "scales"_a)
      .def("decode", convert<&CodedStorage::decode>, "values"_a, "codes"_a, "scales"_a)
      .def("is_kept", &StateList::is_kept, "precision"_a)
      .def(
          "dtype_for",
          [](const StateList& list, nb::handle param, const Precision& precision) {
            const std::optional<DType> dtype = list.dtype_for(to_dtype(param), precision);
            return dtype ? std::optional(name(*dtype)) : std::nullopt;
          },
          "param"_a, "precision"_a);
  using Per = Rule::State::Per;
  nb::enum_<Per>(module, "Per")
      .value("elements", Per::Elements)
      .value("rows", Per::Rows)
      .value("columns", Per::Columns)
      .value("vector_elements", Per::VectorElements);
  nb::class_<Rule>(module, "Rule")
      .def("state_lists", state_lists)
      .def("by_size",
           [](Rule rule) {
             rule.kernel = by_size(rule.kernel);
             return rule;
           })
      .def(
          "check_state_bits",
          [](const Rule& rule, const Precision& precision, const std::vector<std::string>& unused) {
            check_state_bits(rule, precision, unused);
          },
          "precision"_a, "unused"_a)
      .def(
          "declare",
          [](Rule& rule, std::string name, decltype(Rule::State::first) first, Per per, Kind kind) {
            rule.state.push_back({std::move(name), kind, std::move(first), {}, per});
          },
          "name"_a, "first"_a, "per"_a, "kind"_a);
}

}  // namespace

void bind_stepper(nb::module_& module) {
  bind_state(module);
  module.def("built_in_rules", built_in_rules);
  module.def("adafactor_rule", adafactor_rule);
  module.def("muon_rule", muon_rule);

  const nb::class_<StepTensors> base(module, "StepTensors");
  nb::class_<Lists, StepTensors>(module, "Lists")
      .def(nb::init<std::vector<std::vector<nb::object>>, std::vector<size_t>>(), "lists"_a,
           "group_sizes"_a);
  nb::class_<Walk, StepTensors>(module, "Walk")
      .def(nb::init<nb::list, nb::dict, std::vector<size_t>>(), "groups"_a, "state"_a,
           "stand_ins"_a);
  nb::class_<FusedStep>(module, "Stepper")
      .def(nb::init<const Rule&>(), "rule"_a)
      .def("run", run, "tensors"_a, "hyperparameters"_a, "precision"_a,
           "max_grad_norm"_a = nb::none(), "scale"_a = nb::none(), "found_inf"_a = nb::none(),
           "grad_norm"_a = nb::none(), "skipped"_a = nb::none(), "skipped_steps"_a = nb::none(),
           "shards"_a = nb::none(), "only_checks"_a = false, "is_checked"_a = false,
           "before_update"_a = nb::none(), "before_finish"_a = nb::none());
}

}  // namespace lanewise
