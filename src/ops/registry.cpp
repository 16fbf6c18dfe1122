#include "ops/registry.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "schedule/kernel_cache.h"

namespace lanewise::ops {
namespace {

using Kind = Parameter::Kind;

int count_of(const Parameter& choice) {
  if (choice.kind == Kind::DType) return kDTypeCount;
  if (choice.kind == Kind::Rounding) return kDefaultRounding + 1;
  return choice.kind == Kind::Flag ? 2 : static_cast<int>(choice.words.size());
}

/// Which parameters the kernel takes, its tensors first. A choice is built into the kernel, and
/// only stochastic rounding has a seed.
std::vector<size_t> operand_places(const Operation& operation, const Choices& choices) {
  std::vector<size_t> places;
  bool is_stochastic = false;
  auto choice = choices.begin();
  for (size_t place = 0; place < operation.parameters.size(); ++place) {
    const Parameter& parameter = operation.parameters[place];
    if (parameter.is_choice()) {
      const int chosen = *choice++;
      is_stochastic |= parameter.kind == Kind::Rounding && Rounding(chosen) == Rounding::Stochastic;
    } else if (parameter.kind != Kind::Seed || is_stochastic) {
      places.push_back(place);
    }
  }
  // Clang 14 cannot compile the subrange that std::ranges' version gives.
  std::stable_partition(places.begin(), places.end(), [&](size_t place) {
    return operation.parameters[place].kind < Kind::Scalar;
  });
  return places;
}

/// The form that works in place: the result goes to the first tensor.
Definition assigning(Definition definition) {
  definition.name += '_';
  definition.body = [body = definition.body](std::span<const Value> values) {
    assign(values[0], body(values)[0]);
    return std::vector<Value>();
  };
  return definition;
}

}  // namespace

int Parameter::choice_of(std::string_view word, std::string_view operation) const {
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<int>(found - words.begin());
  throw ValueError(
      text(operation, ": ", name, " is '", word, "', but must be '", join(words, "' or '"), "'"));
}

std::optional<Quantization> Operation::fixed_quantization(DType dtype) const {
  if (!range) return {};
  constexpr int kCodes = 256;
  const int width = range->high - range->low;
  const int lowest_code = is_signed(dtype) ? -kCodes / 2 : 0;
  return Quantization{static_cast<double>(width) / kCodes,
                      lowest_code - range->low * kCodes / width, dtype};
}

Variant::Variant(const Operation& operation, const Choices& choices)
    : operation_(operation),
      choices_(choices),
      places_(operand_places(operation, choices)),
      kernel_(definition()) {
  const auto has_fit = [](const Parameter& each) { return each.fit != Fit::Any; };
  if (std::ranges::any_of(operation.parameters, has_fit)) {
    for (const size_t place : std::span(places_).first(kernel_.definition().tensors.size()))
      kernel_.cache()->fits.push_back(operation.parameters[place].fit);
  }
  if (operation.has_twin) twin_.emplace(assigning(definition()));
}

Definition Variant::definition() const {
  Definition made{std::string(operation_.public_name()), {}, {}, {}};
  for (const size_t place : places_) {
    const Parameter& parameter = operation_.parameters[place];
    (parameter.kind < Kind::Scalar ? made.tensors : made.scalars).emplace_back(parameter.name);
  }
  made.body = [this](std::span<const Value> values) {
    for (int slot = 0; const size_t place : places_) {
      const Parameter& parameter = operation_.parameters[place];
      const bool is_right = values[slot].present()
                                ? values[slot].strength() != Value::Strength::Number
                                : parameter.fallback.has_value();
      if (parameter.kind == Kind::Tensor && !is_right)
        fail<TypeError>(Trace::current().label(slot), " must be a tensor");
      ++slot;
    }
    return trace(values);
  };
  return made;
}

const Kernel& Variant::twin() const {
  if (!twin_) throw ValueError(text(operation_.name, ": has no form that works in place"));
  return *twin_;
}

OperandResults Variant::run(std::span<const Operand> operands,
                            const OperandOptions& options) const {
  Operand out = options.out;
  if (operation_.codes == Codes::Kept && !out.values.tensors() && !out.is_quantized()) {
    for (const Quantization& input : operands[0].quantizations) {
      out.quantizations.push_back(operation_.fixed_quantization(input.dtype()).value_or(input));
    }
  }
  Results results = lanewise::run(kernel_, operands, std::span(&out, 1),
                                  {{}, options.skip_if, options.stream, options.host});
  return OperandResults(std::move(results), std::move(out.quantizations));
}

void Variant::run_in_place(std::span<const Operand> operands, const Options& options) const {
  if (options.out) throw ValueError(text(twin().definition().name, ": takes no out"));
  const Operand& x = operands[0];
  if (x.is_quantized()) {
    lanewise::run(kernel_, operands, std::span(&x, 1), options);
  } else {
    lanewise::run(twin(), operands, {}, options);
  }
}

Entry::Entry(Operation operation) : Operation(std::move(operation)) {
  size_t next = 0;
  size_t combinations = 1;
  for (const Parameter& parameter : parameters) {
    if (parameter.is_choice()) combinations *= counts_.at(next++) = count_of(parameter);
  }
  slots_ = std::vector<Slot>(combinations);
}

const Variant& Entry::with(const Choices& choices) const {
  size_t index = 0;
  for (size_t k = 0; k < choices.size(); ++k) index = index * counts_[k] + choices[k];
  Slot& slot = slots_.at(index);
  std::call_once(slot.once, [&] { slot.variant = std::make_unique<Variant>(*this, choices); });
  return *slot.variant;
}

std::span<const Entry> all() {
  static const std::vector<Entry> entries = [] {
    std::vector<Entry> made;
    for (const auto family : {activations, arithmetic, casts, layers, losses}) {
      for (Operation& operation : family()) made.emplace_back(std::move(operation));
    }
    return made;
  }();
  return entries;
}

const Entry& find(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Entry::name);
  if (found == all().end()) throw ValueError(text("no operation is called ", name));
  return *found;
}

Scalar without_zero(const Scalar& scalar) {
  return scalar.form == Scalar::Form::Number && scalar.bits == 0 ? Scalar(false) : scalar;
}

Argument as_seed(const Argument& seed) {
  if (seed.is_list()) return seed;
  const Scalar& number = seed.scalars()[0];
  return number.dtype == DType::UInt64 ? Argument(static_cast<int64_t>(number.bits)) : seed;
}

}  // namespace lanewise::ops
