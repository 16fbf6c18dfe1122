#include "ops/activation.h"

#include <utility>

#include "trace/trace.h"

namespace lanewise {
namespace {

/// The same, but it refuses an x that is not a tensor.
Definition checked(Definition definition) {
  definition.body = [body = definition.body](std::span<const Value> values) {
    if (!values[0].present() || values[0].strength() == Value::Strength::Number) {
      fail<TypeError>(Trace::current().label(0), " must be a tensor");
    }
    return body(values);
  };
  return definition;
}

Definition assigning(Definition definition) {
  definition.name += '_';
  definition.body = [body = definition.body](std::span<const Value> values) {
    assign(values[0], body(values)[0]);
    return std::vector<Value>();
  };
  return definition;
}

}  // namespace

Activation::Activation(std::string_view name, const Definition& definition,
                       std::optional<Range> range)
    : name_(name),
      formula_(definition),
      kernel_(checked(definition)),
      in_place_(assigning(checked(definition))),
      range_(range) {}

std::optional<Quantization> Activation::fixed_quantization(DType dtype) const {
  if (!range_) return {};
  constexpr int kCodes = 256;
  const int width = range_->high - range_->low;
  const int lowest_code = is_signed(dtype) ? -kCodes / 2 : 0;
  return Quantization{static_cast<double>(width) / kCodes,
                      lowest_code - range_->low * kCodes / width, dtype};
}

OperandResults Activation::operator()(std::span<const Operand> arguments,
                                      const OperandOptions& options) const {
  Operand out = options.out;
  if (!out.values.tensors() && !out.is_quantized()) {
    for (const Quantization& input : arguments[0].quantizations) {
      out.quantizations.push_back(fixed_quantization(input.dtype()).value_or(input));
    }
  }
  Results results = run(kernel_, arguments, std::span(&out, 1),
                        {{}, options.skip_if, options.stream, options.host});
  return OperandResults(std::move(results), std::move(out.quantizations));
}

void Activation::in_place(std::span<const Operand> arguments, const Options& options) const {
  if (options.out) throw ValueError(text(in_place_.definition().name, ": takes no out"));
  const Operand& x = arguments[0];
  if (x.is_quantized()) {
    run(kernel_, arguments, std::span(&x, 1), options);
  } else {
    run(in_place_, arguments, {}, options);
  }
}

}  // namespace lanewise
