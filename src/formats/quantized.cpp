// Quantization's formulas and checks.
#include "formats/quantized.h"

#include <algorithm>
#include <limits>

#include "core/enums.h"
#include "core/shape.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

constexpr std::string_view kCodeNeed = "must be int8 or uint8";
constexpr std::string_view kScaleNeed = "must be positive and finite in float32";

bool is_code(DType dtype) { return dtype == DType::Int8 || dtype == DType::UInt8; }
int lowest_code(DType dtype) { return dtype == DType::Int8 ? -128 : 0; }
int highest_code(DType dtype) { return lowest_code(dtype) + 255; }

std::string zero_point_need(DType dtype) {
  return text("must be in [", lowest_code(dtype), ", ", highest_code(dtype), "] for ", dtype);
}

Value is_good_scale(Value scale) {
  // By its bits, since a device that flushes would call a subnormal zero.
  const Value bits = bitcast(cast(scale, DType::Float32), DType::Int32);
  return (bits > 0) & (bits < 0x7F800000);
}

Value is_good_zero_point(Value zero_point, Value lowest, Value highest) {
  const Value wide = cast(zero_point, DType::Int32, {}, true);
  return (wide >= lowest) & (wide <= highest);
}

void require_good(Value scale, Value zero_point, DType dtype) {
  if (!is_integer(zero_point.dtype())) refuse_dtype(zero_point, "must be an integer");
  require(is_good_scale(scale), scale, kScaleNeed);
  require(is_good_zero_point(zero_point, lowest_code(dtype), highest_code(dtype)), zero_point,
          zero_point_need(dtype));
}

/// Whether a kernel that raises its last parameter finds fault with an element of `tensor`.
bool has_fault(const Kernel& check, const Tensor& tensor, DType dtype, Stream stream) {
  bool fault = false;
  const Tensor flag(&fault, DType::Bool, {});
  check({tensor.to(Device(), stream), lowest_code(dtype), highest_code(dtype), flag});
  return fault;
}

double to_double(const Scalar& number) {
  if (number.dtype == DType::Float64) return std::bit_cast<double>(number.bits);
  return number.dtype == DType::Int64 ? static_cast<double>(static_cast<int64_t>(number.bits))
                                      : static_cast<double>(number.bits);
}

void check_scale(const Quantization& of, Stream stream, std::string_view operation) {
  static const Kernel check = kernel(
      "Quantized", {"scale"}, {"lowest", "highest", "fault"},
      [](Value scale, Value, Value, Value fault) { raise_if(!is_good_scale(scale), fault); });
  if (of.scale().is_tensor()) {
    if (!has_fault(check, of.scale().tensor(), of.dtype(), stream)) return;
    throw ValueError(text(operation, ": scale has a bad element; each ", kScaleNeed));
  }
  // The doubles that round to a positive and finite float32.
  const double scale = to_double(of.scale().scalar());
  if (scale > 0x1p-150 && scale < 0x1.ffffffp127) return;
  throw ValueError(text(operation, ": scale is ", scale, ", but ", kScaleNeed));
}

void check_zero_point(const Quantization& of, Stream stream, std::string_view operation) {
  static const Kernel check =
      kernel("Quantized", {"zero_point"}, {"lowest", "highest", "fault"},
             [](Value zero_point, Value lowest, Value highest, Value fault) {
               raise_if(!is_good_zero_point(zero_point, lowest, highest), fault);
             });
  if (of.zero_point().is_tensor()) {
    if (!has_fault(check, of.zero_point().tensor(), of.dtype(), stream)) return;
    throw ValueError(
        text(operation, ": zero_point has a bad element; each ", zero_point_need(of.dtype())));
  }
  const double zero_point = to_double(of.zero_point().scalar());
  if (zero_point >= lowest_code(of.dtype()) && zero_point <= highest_code(of.dtype())) return;
  throw ValueError(
      text(operation, ": zero_point is ", zero_point, ", but ", zero_point_need(of.dtype())));
}

Value decode(Value codes, Value scale, Value zero_point) {
  const Value steps = cast(codes, DType::Float32) - cast(zero_point, DType::Float32);
  return steps * cast(scale, DType::Float32);
}

Value unchanged(Value x) { return x; }

}  // namespace

Value quantize(Value x, Value scale, Value zero_point, DType dtype) {
  check_enum(dtype, kDTypeCount, Trace::current().kernel, ": quantize's dtype");
  if (!is_code(dtype)) fail<TypeError>("the codes' dtype is ", dtype, ", but ", kCodeNeed);
  require_good(scale, zero_point, dtype);
  const Value quotient = cast(x, DType::Float32) / cast(scale, DType::Float32);
  // Sixteen bits reach past every code, and leave room in 32 for the zero point.
  const Value steps = cast(cast(quotient, DType::Int16, Rounding::NearestEven), DType::Int32);
  return cast(steps + cast(zero_point, DType::Int32), dtype, {}, true);
}

Value dequantize(Value codes, Value scale, Value zero_point) {
  if (!is_code(codes.dtype())) refuse_dtype(codes, kCodeNeed);
  require_good(scale, zero_point, codes.dtype());
  return decode(codes, scale, zero_point);
}

Value dequantize_or_nan(Value codes, Value scale, Value zero_point) {
  const auto is_number = [](Value v) { return v.strength() == Value::Strength::Number; };
  if (is_number(scale) && is_number(zero_point)) return dequantize(codes, scale, zero_point);
  const DType dtype = codes.dtype();
  const Value is_good = is_good_scale(scale) &
                        is_good_zero_point(zero_point, lowest_code(dtype), highest_code(dtype));
  const float nan = std::numeric_limits<float>::quiet_NaN();
  return decode(codes, where(is_good, cast(scale, DType::Float32), nan), zero_point);
}

Quantization::Quantization(Parameter scale, Parameter zero_point, DType dtype, Stream stream,
                           std::string_view operation, Wait wait)
    : scale_(std::move(scale)), zero_point_(std::move(zero_point)), dtype_(dtype) {
  check_enum(dtype, kDTypeCount, operation, ": dtype");
  if (!is_code(dtype)) {
    throw TypeError(text(operation, ": the codes' dtype is ", dtype, ", but ", kCodeNeed));
  }
  const DType type =
      zero_point_.is_tensor() ? zero_point_.tensor().dtype() : zero_point_.scalar().dtype;
  const auto is_checked = [&](const Parameter& parameter) {
    return wait == Wait::Yes || !parameter.is_tensor() || parameter.tensor().device().is_host();
  };
  if (is_checked(scale_)) check_scale(*this, stream, operation);
  if (!is_integer(type)) {
    throw TypeError(text(operation, ": zero_point has dtype ", type, ", but must be an integer"));
  }
  if (is_checked(zero_point_)) check_zero_point(*this, stream, operation);
}

void Quantization::check_fits(const View& tensor, std::string_view operation,
                              std::string_view label) const {
  const auto check = [&](const Parameter& parameter, std::string_view name) {
    if (!parameter.is_tensor() || !tensor.present()) return;
    const Shape& shape = parameter.tensor().shape();
    const auto fits = [](int64_t own, int64_t whole) { return own == 1 || own == whole; };
    if (std::cmp_greater(shape.size(), tensor.rank) ||
        !std::ranges::equal(shape, shape_of(tensor).last(shape.size()), fits)) {
      throw ValueError(text(operation, ": ", name, " has shape ", shape, ", but ", label,
                            " has shape ", shape_of(tensor)));
    }
    if (parameter.tensor().device() != tensor.device) {
      throw ValueError(text(operation, ": ", name, " is on ", parameter.tensor().device(), ", but ",
                            label, " is on ", tensor.device));
    }
  };
  check(scale_, "scale");
  check(zero_point_, "zero_point");
}

Quantized::Quantized(Tensor codes, Quantization quantization)
    : codes_(std::move(codes)), quantization_(std::move(quantization)) {
  if (codes_.dtype() != quantization_.dtype()) {
    throw TypeError(text("Quantized: codes has dtype ", codes_.dtype(),
                         ", but its quantization is for ", quantization_.dtype()));
  }
  quantization_.check_fits(codes_.view(), "Quantized", "codes");
}

OperandResults quantize(Tensors x, Quantization::Parameter scale,
                        Quantization::Parameter zero_point, DType dtype, const Options& options) {
  return quantize(x,
                  {{std::move(scale), std::move(zero_point), dtype, options.stream, "quantize",
                    Quantization::Wait::No}},
                  options);
}

OperandResults quantize(Tensors x, std::vector<Quantization> quantizations,
                        const Options& options) {
  static const Kernel copy = kernel("quantize", {"x"}, unchanged);
  if (quantizations.size() != 1 && quantizations.size() != x.size()) {
    throw ValueError(
        text("quantize: has ", quantizations.size(), " scales, but x has ", x.size(), " tensors"));
  }
  for (size_t i = 0; i < x.size(); ++i) {
    const std::string label = x.is_list() ? text("x[", i, "]") : "x";
    View view;
    try {
      view = x[i];
    } catch (const std::invalid_argument&) {
      break;  // the call reports it, by name
    }
    quantizations[quantizations.size() == 1 ? 0 : i].check_fits(view, "quantize", label);
  }
  const Operand in(x);
  Operand out(options.out, std::move(quantizations));
  Results codes = run(copy, std::span(&in, 1), std::span(&out, 1), options);
  return OperandResults(std::move(codes), std::move(out.quantizations));
}

Results dequantize(const Operand& x, const Options& options) {
  static const Kernel copy = kernel("dequantize", {"x"}, unchanged);
  if (!x.is_quantized() && x.values.size() > 0)
    throw TypeError("dequantize: x must be Quantized, or Blocks");
  const Operand out(options.out);
  return run(copy, std::span(&x, 1), std::span(&out, 1), options);
}

}  // namespace lanewise
