// Python's objects as operands that may be quantized.
#pragma once

#include <optional>
#include <span>

#include "caller.h"
#include "lanewise/quantized.h"

namespace lanewise {

/// lanewise.Quantized.
struct PythonQuantized {
  nb::object codes;
  nb::object scale;
  nb::object zero_point;
  /// Nothing inside a kernel, where the three are traced.
  std::optional<Quantization> quantization;
};

/// Null for any other object.
const PythonQuantized* as_quantized(nb::handle object);

/// Whether it is a Quantized, or a list that starts with one.
bool has_codes(nb::handle object);

/// Nothing unless the object is a Quantized or a list of them. `kernel` and `slot` name it in
/// errors.
std::optional<Operand> lend_quantized(Caller& caller, nb::handle object, const Definition& kernel,
                                      size_t slot);

/// A place for a result, quantized or not, or None.
Operand lend_place(Caller& caller, nb::handle out, const Definition& kernel);

/// As in PyTorch, a 0-d CPU tensor beside tensors on another device is a number. This replaces it.
void unwrap_host_scalars(std::span<nb::object> objects);

}  // namespace lanewise
