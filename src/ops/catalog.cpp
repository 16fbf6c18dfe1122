#include "ops/catalog.h"

#include <algorithm>

#include "core/text.h"
#include "lanewise/plan.h"
#include "ops/activation.h"

namespace lanewise {

std::span<const Builtin> catalog() {
  static const std::vector<Builtin> table = [] {
    const Sample tensor;
    std::vector<Builtin> all{
        {"where", where_kernel(), {{.dtype = DType::Bool}, tensor, tensor}},
        {"quantize", quantize_kernel(), {tensor, {0.1}, {0}}},
        {"dequantize", dequantize_kernel(), {{.dtype = DType::Int8}, {0.1}, {0}}},
    };
    for (const Activation& activation : activations()) {
      all.push_back({activation.name(), activation.kernel(), {tensor}});
      for (const Scalar& number : activation.samples()) all.back().samples.push_back({number});
    }
    return all;
  }();
  return table;
}

std::string emit_builtin(std::string_view name, std::string_view backend, DType dtype) {
  const auto found = std::ranges::find(catalog(), name, &Builtin::name);
  if (found == catalog().end()) {
    std::vector<std::string_view> names;
    for (const Builtin& builtin : catalog()) names.push_back(builtin.name);
    throw ValueError(text("emit: op is '", name, "', but must be one of ", join(names)));
  }
  static constexpr int64_t kLength = 1 << 20;
  static constexpr int64_t kStride = 1;
  std::vector<Argument> arguments;
  for (const Sample& sample : found->samples) {
    const bool is_scalar = arguments.size() >= found->kernel.definition().tensors.size();
    const View tensor{nullptr,
                      &kLength,
                      &kStride,
                      static_cast<int16_t>(is_scalar ? 0 : 1),
                      sample.dtype.value_or(dtype),
                      true,
                      {}};
    arguments.emplace_back(sample.number.form == Scalar::Form::Absent ? tensor : sample.number);
  }
  Plan plan;
  plan.bind(found->kernel, {.arguments = arguments, .allocate = [](auto...) { return nullptr; }});
  return join(plan.emit(backend), "\n");
}

}  // namespace lanewise
