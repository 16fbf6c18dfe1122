// Quantization, step by step in float32.
#include <cmath>
#include <stdexcept>

#include "tools/verify/format.h"

namespace lanewise::verify::oracle {
namespace {

void require_valid(const Quantization& q) {
  if (q.type != DType::Int8 && q.type != DType::UInt8) {
    throw std::invalid_argument("quantization: the type is " + std::string(lanewise::name(q.type)) +
                                ", but must be int8 or uint8");
  }
  if (!(q.scale > 0) || std::isinf(q.scale)) {
    throw std::invalid_argument("quantization: the scale is " + std::to_string(q.scale) +
                                ", but must be positive and finite");
  }
  if (q.zero_point < limits_of(q.type).lowest || q.zero_point > limits_of(q.type).largest) {
    throw std::invalid_argument("quantization: the zero point is " + std::to_string(q.zero_point) +
                                ", which does not fit " + std::string(lanewise::name(q.type)));
  }
}

}  // namespace

Bits quantize(float value, const Quantization& q) {
  require_valid(q);
  const float steps = std::isnan(value) ? 0 : std::nearbyint(value / q.scale);
  return element_of(Real{steps} + q.zero_point, q.type).bits;
}

float dequantize(Bits code, const Quantization& q) {
  require_valid(q);
  return static_cast<float>(value_of({q.type, code}) - q.zero_point) * q.scale;
}

Bits evaluate_quantized(const Call& call, Bits code, const Quantization& in,
                        const Quantization& out) {
  const Element x = element_of(dequantize(code, in), DType::Float32);
  return quantize(value_of(evaluate(call, x).rounded), out);
}

}  // namespace lanewise::verify::oracle
