// Runs any kernel on quantized operands, through a variant that takes their scales and zero points.
#include <algorithm>
#include <array>
#include <forward_list>

#include "core/lock.h"
#include "core/recycled.h"
#include "formats/quantized.h"
#include "plan/places.h"
#include "schedule/kernel_cache.h"

namespace lanewise {
namespace {

/// A letter for each parameter, then for each place of `out`.
using Pattern = std::string;
constexpr char kPlain = '-';
constexpr char kPerTensor = 't';
constexpr char kPerChannel = 'c';

char letter_of(const Operand& operand) {
  const auto varies = [](const Quantization::Parameter& parameter) {
    return parameter.is_tensor() && parameter.tensor().size() != 1;
  };
  const auto by_channel = [&](const Quantization& of) {
    return varies(of.scale()) || varies(of.zero_point());
  };
  if (!operand.is_quantized()) return kPlain;
  return std::ranges::any_of(operand.quantizations, by_channel) ? kPerChannel : kPerTensor;
}

/// Where a variant takes what. Its tensors are the kernel's, then the scales and zero points that
/// vary by channel; its scalars are the kernel's, then the other ones, then the codes' dtypes.
struct Slots {
  struct Of {
    size_t value = 0;
    size_t scale = 0;  // the zero point follows
    size_t dtype = 0;
  };
  Recycled<Of> operands;
  size_t tensors = 0;
  size_t count = 0;

  Slots(const Definition& kernel, const Pattern& pattern) : operands(pattern.size()) {
    const auto place_scales = [&](char letter) {
      for (size_t k = 0; k < pattern.size(); ++k) {
        if (pattern[k] == letter) operands[k].scale = std::exchange(count, count + 2);
      }
    };
    size_t next = 0;
    while (next < kernel.tensors.size()) operands[next++].value = count++;
    place_scales(kPerChannel);
    tensors = count;
    while (std::cmp_less(next, skip_slot(kernel))) operands[next++].value = count++;
    place_scales(kPerTensor);
    for (size_t k = 0; k < pattern.size(); ++k) {
      if (pattern[k] != kPlain) operands[k].dtype = count++;
    }
  }
};

std::vector<Value> run_variant(const Definition& kernel, const Pattern& pattern,
                               std::span<const Value> values) {
  const Slots slots(kernel, pattern);
  const size_t parameters = skip_slot(kernel);
  const auto code_type = [&](size_t operand) {
    return static_cast<DType>(*values[slots.operands[operand].dtype].constant());
  };

  std::vector<Value> arguments;
  for (size_t k = 0; k < parameters; ++k) {
    const Slots::Of& at = slots.operands[k];
    arguments.push_back(values[at.value]);
    if (pattern[k] == kPlain) continue;
    if (arguments[k].dtype() != code_type(k))
      refuse_dtype(arguments[k], text("its codes must be ", code_type(k)));
    arguments[k] = dequantize_or_nan(arguments[k], values[at.scale], values[at.scale + 1]);
  }
  std::vector<Value> results = kernel.body(arguments);
  for (size_t r = 0; r < std::min(results.size(), pattern.size() - parameters); ++r) {
    const size_t k = parameters + r;
    if (pattern[k] == kPlain) continue;
    const size_t scale = slots.operands[k].scale;
    const DType dtype = code_type(k);
    results[r] = quantize(results[r], values[scale], values[scale + 1], dtype);
  }
  return results;
}

Definition define_variant(const Definition& kernel, const Pattern& pattern) {
  const Slots slots(kernel, pattern);
  std::vector<std::string> owners = kernel.tensors;
  owners.insert(owners.end(), kernel.scalars.begin(), kernel.scalars.end());
  std::vector<std::string> names(slots.count);
  const size_t parameters = owners.size();
  for (size_t k = 0; k < parameters; ++k) names[slots.operands[k].value] = owners[k];
  for (size_t r = 0; r < pattern.size() - parameters; ++r) {
    owners.push_back(pattern.size() - parameters == 1 ? "out" : text("out[", r, "]"));
  }
  for (size_t k = 0; k < pattern.size(); ++k) {
    if (pattern[k] == kPlain) continue;
    names[slots.operands[k].scale] = owners[k] + ".scale";
    names[slots.operands[k].scale + 1] = owners[k] + ".zero_point";
    names[slots.operands[k].dtype] = owners[k] + ".dtype";
  }
  const auto first_scalar = names.begin() + static_cast<ptrdiff_t>(slots.tensors);
  // The kernel owns its variants, so it outlives them.
  const auto body = [&kernel, pattern](std::span<const Value> values) {
    return run_variant(kernel, pattern, values);
  };
  return {kernel.name,
          {names.begin(), first_scalar},
          {first_scalar, names.end()},
          body,
          kernel.broadcasts,
          kernel.gaps_in,
          kernel.by_size};
}

Kernel variant_of(const Kernel& kernel, const Pattern& pattern) {
  const std::scoped_lock lock(setup_mutex());
  auto& variants = kernel.cache()->variants;
  const auto known = variants.find(pattern);
  if (known != variants.end()) return known->second;
  return variants
      .emplace(pattern, make_variant(kernel, define_variant(kernel.definition(), pattern)))
      .first->second;
}

/// A body cannot see the places of its results, so their dtypes are checked here.
void check_codes(const Definition& kernel, const Operand& place, const std::string& name) {
  const Tensors& codes = place.values.tensors();
  for (size_t i = 0; i < codes.size(); ++i) {
    View view;
    try {
      view = codes[i];
    } catch (const std::invalid_argument&) {
      return;  // the plan reads it next, and names the fault
    }
    const DType wanted = place.quantizations[std::min(i, place.quantizations.size() - 1)].dtype();
    if (!view.present() || view.dtype == wanted) continue;
    throw TypeError(text(kernel.name, ": ", name, codes.is_list() ? text("[", i, "]") : "",
                         " has dtype ", view.dtype, ", but its codes must be ", wanted));
  }
}

Results run_quantized(const Kernel& kernel, std::span<const Operand> arguments,
                      std::span<const Operand> out, const Options& options) {
  const Definition& definition = kernel.definition();
  if (std::cmp_not_equal(arguments.size(), skip_slot(definition))) {
    throw TypeError(text(definition.name, ": takes ", skip_slot(definition), " arguments, but got ",
                         arguments.size()));
  }
  Recycled<const Operand*> operands;
  Pattern pattern;
  for (const std::span<const Operand> part : {arguments, out}) {
    for (const Operand& operand : part) {
      operands.push_back(&operand);
      pattern += letter_of(operand);
    }
  }
  const Slots slots(definition, pattern);
  Recycled<Argument> passed(slots.count);
  Recycled<Tensors> places;
  std::forward_list<std::vector<Scalar>> lists;
  for (size_t k = 0; k < operands.size(); ++k) {
    const Operand& operand = *operands[k];
    const Slots::Of& at = slots.operands[k];
    if (k < arguments.size()) passed[at.value] = operand.values;
    if (k >= arguments.size()) places.push_back(operand.values.tensors());
    if (!operand.is_quantized()) continue;
    if (k >= arguments.size())
      check_codes(definition, operand,
                  out.size() == 1 ? "out" : text("out[", places.size() - 1, "]"));
    const auto each = [&](auto part) -> Argument {
      if (operand.quantizations.size() == 1) return part(operand.quantizations[0]);
      std::vector<Scalar>& list = lists.emplace_front();
      std::ranges::transform(operand.quantizations, std::back_inserter(list), part);
      return list;
    };
    passed[at.scale] = each([](const Quantization& of) { return of.scale().scalar(); });
    passed[at.scale + 1] = each([](const Quantization& of) { return of.zero_point().scalar(); });
    passed[at.dtype] =
        each([](const Quantization& of) { return Scalar::constant(static_cast<int>(of.dtype())); });
  }
  const bool all_plain = pattern.find_first_not_of(kPlain) == Pattern::npos;
  return (all_plain ? kernel : variant_of(kernel, pattern))(passed, places, options);
}

}  // namespace

Results run(const Kernel& kernel, std::span<const Operand> arguments, std::span<const Operand> out,
            const Options& options) {
  constexpr size_t kFew = 4;
  const auto is_plain = [](std::span<const Operand> operands) {
    return operands.size() <= kFew && std::ranges::none_of(operands, &Operand::is_quantized);
  };
  if (!is_plain(arguments) || !is_plain(out)) return run_quantized(kernel, arguments, out, options);
  // The usual small call allocates nothing here.
  std::array<Argument, kFew> values;
  std::array<Tensors, kFew> places;
  std::ranges::transform(arguments, values.begin(), &Operand::values);
  std::ranges::transform(out, places.begin(), [](const Operand& o) { return o.values.tensors(); });
  return kernel(std::span(values).first(arguments.size()), std::span(places).first(out.size()),
                options);
}

Kernel make_variant(const Kernel& kernel, Definition definition) {
  Kernel variant(std::move(definition));
  variant.cache()->fits = kernel.cache()->fits;
  return variant;
}

size_t added_tensors(std::span<const Operand> arguments, std::span<const Operand> out) {
  return 2 * (std::ranges::count(arguments, kPerChannel, letter_of) +
              std::ranges::count(out, kPerChannel, letter_of));
}

Operand::Operand(std::span<const Quantized> list)
    : values(Places::list_of<&Quantized::codes>(list)) {
  for (const Quantized& tensor : list) quantizations.push_back(tensor.quantization());
}

Operand::Operand(const OperandResults& results)
    : values(results.operator Tensors()), quantizations(results.quantizations()) {}

OperandResults::operator std::vector<Quantized>() const {
  std::vector<Quantized> list;
  for (const Tensor& codes : only().tensors) {
    if (quantizations_.empty())
      throw TypeError("a call gave plain tensors, but codes were expected");
    list.emplace_back(codes, quantizations_[quantizations_.size() == 1 ? 0 : list.size()]);
  }
  return list;
}

OperandResults::operator Quantized() const {
  const std::vector<Quantized> list = *this;
  if (list.size() == 1) return list[0];
  throw TypeError(text("a call gave ", list.size(), " tensors, but one was expected"));
}

}  // namespace lanewise
