// Quantized tensors, and how any kernel runs on them.
#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

/// x / scale in float32, rounded half to even, plus the zero point, clamped. NaN gives the zero
/// point. `dtype` is int8 or uint8.
Value quantize(Value x, Value scale, Value zero_point, DType dtype);
/// (codes - zero_point) * scale in float32.
Value dequantize(Value codes, Value scale, Value zero_point);

/// What int8 or uint8 codes stand for.
class Quantization {
 public:
  /// A number, or a tensor that broadcasts to the codes.
  class Parameter {
   public:
    template <class T>
    requires std::is_arithmetic_v<T> Parameter(T number) : number_(number) {}
    Parameter(Tensor tensor) : tensor_(std::move(tensor)) {}

    bool is_tensor() const { return tensor_.view().present(); }
    const Tensor& tensor() const { return tensor_; }
    Scalar scalar() const { return is_tensor() ? Scalar(tensor_) : number_; }

   private:
    Scalar number_;
    Tensor tensor_;
  };

  /// Whether to wait for a device, to check the scale or the zero point that it holds.
  enum class Wait : bool { No, Yes };

  /// Refuses, in the name of `operation`, a scale that is not positive and finite in float32 and a
  /// zero point outside `dtype`. A bad one that was not waited for dequantizes to NaN.
  Quantization(Parameter scale, Parameter zero_point, DType dtype, Stream stream = {},
               std::string_view operation = "Quantized", Wait wait = Wait::Yes);

  const Parameter& scale() const { return scale_; }
  const Parameter& zero_point() const { return zero_point_; }
  DType dtype() const { return dtype_; }

  /// Refuses a tensor to whose shape the scale or the zero point does not broadcast.
  void check_fits(const View& tensor, std::string_view operation, std::string_view label) const;

 private:
  Parameter scale_;
  Parameter zero_point_;
  DType dtype_;
};

/// Codes and their meaning. Copies share the elements.
class Quantized {
 public:
  Quantized(Tensor codes, Quantization quantization);
  Quantized(const Tensor& codes, Quantization::Parameter scale, Quantization::Parameter zero_point,
            Stream stream = {})
      : Quantized(codes, {std::move(scale), std::move(zero_point), codes.dtype(), stream}) {}

  const Tensor& codes() const { return codes_; }
  const Quantization& quantization() const { return quantization_; }

 private:
  Tensor codes_;
  Quantization quantization_;
};

class OperandResults;

/// An argument or a place for a result that may be quantized, borrowed for one call.
struct Operand {
  Argument values;
  /// None for plain values; otherwise one for all the tensors, or one for each.
  std::vector<Quantization> quantizations;

  Operand() = default;
  template <std::convertible_to<Argument> T>
  Operand(const T& plain) : values(plain) {}
  Operand(const Quantized& tensor) : values(tensor.codes()), quantizations{tensor.quantization()} {}
  Operand(std::span<const Quantized> list);
  Operand(const std::vector<Quantized>& list) : Operand(std::span(list)) {}
  Operand(const OperandResults& results);
  /// As a place for a result, default `codes` ask for new ones.
  Operand(const Argument& codes, std::vector<Quantization> quantizations)
      : values(codes), quantizations(std::move(quantizations)) {}

  bool is_quantized() const { return !quantizations.empty(); }
};

/// Options whose `out` may be quantized.
struct OperandOptions {
  Operand out{};
  Tensors skip_if{};
  Stream stream{};
  Host* host = nullptr;
};

/// Results that convert to a Quantized, or a list of them, if they are codes.
class OperandResults : public Results {
 public:
  explicit OperandResults(Results results, std::vector<Quantization> quantizations = {})
      : Results(std::move(results)), quantizations_(std::move(quantizations)) {}

  const std::vector<Quantization>& quantizations() const { return quantizations_; }

  operator Quantized() const;
  operator std::vector<Quantized>() const;

 private:
  std::vector<Quantization> quantizations_;
};

/// Runs any kernel, with its quantized arguments dequantized on load and its quantized results
/// quantized on store. `out` takes the place of `options.out`.
Results run(const Kernel& kernel, std::span<const Operand> arguments, std::span<const Operand> out,
            const Options& options = {});

/// In the plan that such a run gives its Host, the kernel's scalars come this many places later.
size_t added_tensors(std::span<const Operand> arguments, std::span<const Operand> out);

/// `options.out` takes the codes. It does not wait for a scale or a zero point on a device.
OperandResults quantize(Tensors x, Quantization::Parameter scale,
                        Quantization::Parameter zero_point, DType dtype,
                        const Options& options = {});
/// With one quantization for all the tensors, or one for each.
OperandResults quantize(Tensors x, std::vector<Quantization> quantizations,
                        const Options& options = {});

/// Gives float32.
Results dequantize(const Operand& x, const Options& options = {});

}  // namespace lanewise
