#include "optim/state.h"

#include <algorithm>

#include "core/shape.h"
#include "core/text.h"
#include "lanewise/optim.h"

namespace lanewise {
namespace {

using Holds = StateList::Holds;
using Per = Rule::State::Per;

/// The parameters and the gradients come before the state.
constexpr size_t kFirstState = 2;

/// The names of the rule's state of the parameter's shape, and of its 0-d state.
std::span<const std::string> tensor_states(const Rule& rule) {
  return std::span(rule.kernel.definition().tensors).subspan(kFirstState);
}
std::span<const std::string> scalar_states(const Rule& rule) {
  return std::span(rule.kernel.definition().scalars).first(rule.scalar_states);
}

/// The value of an option, if the recipe gives it as a number.
std::optional<double> number_of(const Argument& argument) {
  if (argument.tensors() || argument.size() != 1) return {};
  const Scalar& scalar = argument.scalars()[0];
  if (scalar.form != Scalar::Form::Number && scalar.form != Scalar::Form::Constant) return {};
  if (is_float(scalar.dtype)) return std::bit_cast<double>(scalar.bits);
  return is_signed(scalar.dtype) ? static_cast<double>(static_cast<int64_t>(scalar.bits))
                                 : static_cast<double>(scalar.bits);
}

const CodedStorage* coding_of(Rule::State::Kind kind) {
  using Kind = Rule::State::Kind;
  return kind == Kind::Average            ? &signed_codes()
         : kind == Kind::AverageOfSquares ? &root_codes()
                                          : nullptr;
}

}  // namespace

bool StateList::may_hold_squares() const {
  return holds == Holds::Elements && kind != Kind::Average && kind != Kind::Center &&
         kind != Kind::Other;
}

bool StateList::is_kept(const Precision& precision) const {
  if (holds == Holds::Master) return precision.master_weights;
  const bool has_noise = precision.rounding == Rounding::Stochastic || precision.state_bits;
  if (holds == Holds::Count) return has_noise && !is_redundant;
  return !is_coded() || precision.state_bits;
}

bool StateList::suits_rank(size_t rank, const Precision& precision) const {
  if (coding != nullptr) return is_coded() == (precision.state_bits && rank >= 2);
  return is_factor() ? rank >= 2 : per != Per::VectorElements || rank < 2;
}

Shape StateList::shape_for(const Shape& param) const {
  if (holds == Holds::Scales && !param.empty()) {
    return {param[0], pieces(count_of(std::span(param).subspan(1)).value_or(0), kCodedBlock)};
  }
  Shape shape = is_scalar() ? Shape() : param;
  if (is_factor()) shape.at(shape.size() - (per == Per::Rows ? 1 : 2)) = 1;
  return shape;
}

std::optional<DType> StateList::dtype_for(DType param, const Precision& precision) const {
  if (!is_kept(precision)) return {};
  if (is_scalar()) return DType::Float32;  // 16 bits would stop counting
  // A factor is small, and an average in 16 bits would stall.
  if (is_factor()) return param == DType::Float64 ? param : DType::Float32;
  if (is_coded()) return DType::UInt8;
  if (holds == Holds::Master) {
    return param == storage->param ? std::optional(storage->dtype) : std::nullopt;
  }
  // float16 cannot hold a squared gradient, and master weights promise a float32 run.
  const bool widens =
      param == DType::Float16 || (param == DType::BFloat16 && precision.master_weights);
  return precision.state_dtype.value_or(widens ? DType::Float32 : param);
}

void check_rule(const Rule& rule) {
  const Definition& kernel = rule.kernel.definition();
  if (kernel.tensors.size() < kFirstState || rule.scalar_states > kernel.scalars.size()) {
    throw ValueError(
        text(kernel.name, ": a rule takes the parameters, the gradients and its state"));
  }
  if (rule.norms > 0 && !rule.finish) {
    throw ValueError(text(kernel.name, ": a rule that has norms needs finish"));
  }
  for (const Rule::State& state : rule.state) {
    if (std::ranges::count(tensor_states(rule), state.name) == 0 &&
        std::ranges::count(scalar_states(rule), state.name) == 0) {
      throw ValueError(text(kernel.name, ": the rule declares '", state.name,
                            "', but its kernel has no such state"));
    }
  }
}

void check_state_bits(const Rule& rule, const Precision& precision,
                      std::span<const std::string> unused) {
  if (!precision.state_bits) return;
  const auto refuse = [&](const auto&... why) {
    throw ValueError(text(rule.kernel.definition().name, ": state_bits is ", *precision.state_bits,
                          ", but ", why...));
  };
  if (precision.state_bits != 8) refuse("the only choice is 8");
  bool has_codes = false;
  for (const StateList& list : state_lists(rule)) {
    if (list.holds != Holds::Elements || std::ranges::count(unused, list.name) > 0) continue;
    if (list.kind == Rule::State::Kind::Center) {
      refuse("a centered variance cannot be coded: taking the square of ", list.name,
             " off it would turn it negative");
    }
    has_codes |= list.coding != nullptr;
  }
  if (!has_codes) refuse("there is nothing to code: it keeps no average of gradients or squares");
}

std::vector<StateList> state_lists(const Rule& rule) {
  check_rule(rule);
  std::vector<StateList> lists;
  const auto add = [&](const std::string& name, Holds holds) {
    const auto declared = std::ranges::find(rule.state, name, &Rule::State::name);
    lists.push_back({declared == rule.state.end() ? Rule::State{name} : *declared, holds});
    const Per per = lists.back().per;
    if (holds == Holds::Elements && (per == Per::Rows || per == Per::Columns))
      lists.back().holds = Holds::Factor;
  };
  for (const std::string& name : tensor_states(rule)) add(name, Holds::Elements);
  for (const std::string& name : scalar_states(rule)) add(name, Holds::Scalar);
  for (const MasterStorage& storage : master_storages()) {
    lists.push_back({{storage.name}, Holds::Master, &storage});
  }
  lists.push_back({{"step"}, Holds::Count, nullptr, own_step_count(rule).has_value()});
  for (size_t k = 0; k < tensor_states(rule).size(); ++k) {
    if (lists[k].per == Per::Elements) lists[k].coding = coding_of(lists[k].kind);
    if (lists[k].coding == nullptr) continue;
    // The codes keep the first value of what they stand for.
    StateList codes = lists[k];
    codes.stands_for = k;
    StateList scales = codes;
    codes.name += "_codes";
    codes.holds = Holds::Codes;
    scales.name += "_scales";
    scales.holds = Holds::Scales;
    scales.first = double{kSmallestScale};
    for (const std::string& name : {codes.name, scales.name}) {
      if (std::ranges::count(lists, name, &StateList::name) == 0) continue;
      throw ValueError(text(rule.kernel.definition().name, ": ", name,
                            " is the name of 8-bit state; rename it"));
    }
    lists.insert(lists.end(), {codes, scales});
  }
  return lists;
}

PrecisionState take_precision_state(const Rule& rule, std::vector<Argument>& arguments) {
  constexpr size_t kFirstCoded = kMasterStorages + 1;
  const size_t tensors = rule.kernel.definition().tensors.size();
  if (arguments.size() < tensors + kFirstCoded) throw ValueError("a step has too few lists");
  // A caller that gives its scalar state as numbers has no lists for it, and none for codes.
  const size_t own = std::min(tensors + rule.scalar_states, arguments.size() - kFirstCoded);
  const auto added = std::span(arguments).subspan(own);
  PrecisionState state{added[0].tensors(), added[1].tensors(), added[2].tensors()};
  const auto coded = added.subspan(kFirstCoded);
  if (std::ranges::any_of(coded, [](const Argument& list) { return bool(list.tensors()); })) {
    std::ranges::transform(coded, std::back_inserter(state.coded), &Argument::tensors);
  }
  arguments.resize(own);
  return state;
}

std::optional<size_t> own_step_count(const Rule& rule) {
  for (size_t k = 0; k < rule.scalar_states; ++k) {
    if (scalar_states(rule)[k] == "step") return k;
  }
  return {};
}

InitialState InitialState::of(const Rule* rule, std::span<const Argument> hyperparameters,
                              std::span<const std::pair<std::string, double>> others) {
  if (rule == nullptr || rule->state.empty()) return {};
  check_rule(*rule);
  const auto names = std::span(rule->kernel.definition().scalars).subspan(rule->scalar_states);
  const auto option = [&](const std::string& name) -> std::optional<double> {
    for (size_t k = 0; k < std::min(names.size(), hyperparameters.size()); ++k) {
      if (names[k] == name) return number_of(hyperparameters[k]);
    }
    for (const auto& [other, value] : others) {
      if (other == name) return value;
    }
    return {};
  };

  InitialState initial;
  for (const Rule::State& state : rule->state) {
    const auto is_zero = [&](const std::string& name) { return option(name) == 0.0; };
    if (std::ranges::any_of(state.needs, is_zero)) initial.unused.push_back(state.name);
    const auto* const named = std::get_if<std::string>(&state.first);
    const double first = named != nullptr ? option(*named).value_or(0) : get<double>(state.first);
    if (first != 0) initial.values.emplace_back(state.name, first);
  }
  return initial;
}

}  // namespace lanewise
