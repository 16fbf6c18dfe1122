// The built-in kernels by name, with sample arguments from which to generate their source.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

/// A typical argument: a number if it has one, and otherwise a dense tensor.
struct Sample {
  Scalar number{};
  /// By default the dtype that the user asks for.
  std::optional<DType> dtype{};
};

struct Builtin {
  std::string_view name;
  Kernel kernel;
  std::vector<Sample> samples;
};

std::span<const Builtin> catalog();

/// The source that `backend` would compile for a built-in on tensors of `dtype`.
std::string emit_builtin(std::string_view name, std::string_view backend, DType dtype);

const Kernel& where_kernel();
const Kernel& quantize_kernel();
const Kernel& dequantize_kernel();

}  // namespace lanewise
