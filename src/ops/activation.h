// What all activations share: a kernel, its in-place twin, and the quantization of new codes.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "lanewise/quantized.h"

namespace lanewise {

class Activation {
 public:
  /// The results of a bounded function, over which its new codes are spread.
  struct Range {
    int low;
    int high;
  };

  /// The first parameter is x.
  Activation(std::string_view name, const Definition& definition, std::optional<Range> range = {});

  std::string_view name() const { return name_; }
  /// For use within another kernel, where x may be a number too.
  const Definition& formula() const { return formula_; }

  /// How new codes are quantized; nothing if they are like the input's.
  std::optional<Quantization> fixed_quantization(DType dtype) const;

  OperandResults operator()(std::span<const Operand> arguments,
                            const OperandOptions& options) const;
  void in_place(std::span<const Operand> arguments, const Options& options) const;

  OperandResults operator()(std::initializer_list<Operand> arguments,
                            const OperandOptions& options) const {
    return (*this)(std::span(arguments), options);
  }
  void in_place(std::initializer_list<Operand> arguments, const Options& options) const {
    in_place(std::span(arguments), options);
  }

 private:
  std::string_view name_;
  Definition formula_;
  Kernel kernel_;
  Kernel in_place_;
  std::optional<Range> range_;
};

std::span<const Activation> activations();
const Activation& activation(std::string_view name);
const Activation& gelu_activation(std::string_view approximate);

/// Refuses anything but "none" and "tanh".
bool is_tanh_approximation(std::string_view approximate);

}  // namespace lanewise
