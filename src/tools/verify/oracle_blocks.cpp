#include "tools/verify/oracle_blocks.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "tools/verify/format.h"

namespace lanewise::verify::oracle {
namespace {

constexpr int kBias = 127;

/// The least power of two that is no smaller, as its exponent.
int exponent_above(float x) {
  const int below = std::ilogb(x);
  return std::ldexp(1.0, below) == x ? below : below + 1;
}

}  // namespace

float to_float(Element element) {
  return std::bit_cast<float>(
      static_cast<uint32_t>(cast({element.type, DType::Float32}, element.bits)));
}

Bits from_float(float value, DType type, Rounding rounding, bool saturate, uint32_t noise) {
  return cast({DType::Float32, type, rounding, saturate}, std::bit_cast<uint32_t>(value), noise);
}

DType BlockRule::scale() const {
  if (kind == Float32) return DType::Float32;
  return kind == TwoLevels ? DType::Float8E4M3FN : DType::Float8E8M0FNU;
}

float BlockRule::largest() const { return static_cast<float>(limits_of(code).largest); }

TensorScale tensor_scale(std::span<const float> tensor, std::optional<float> given) {
  if (given) return {std::min(1 / *given, FLT_MAX), *given};
  float peak = 0;
  for (const float x : tensor) {
    if (std::isfinite(x)) peak = std::max(peak, std::abs(x));
  }
  const float gain = peak == 0 ? 1 : std::min(2688 / peak, FLT_MAX);
  return {gain, 1 / gain};
}

Bits block_scale(const BlockRule& rule, std::span<const float> block, TensorScale tensor) {
  float peak = 0;
  for (const float x : block) {
    if (!std::isfinite(x)) return from_float(NAN, rule.scale());
    peak = std::max(peak, std::abs(x));
  }
  const float largest = rule.largest();
  switch (rule.kind) {
    case BlockRule::Floor:
      return peak == 0 ? 0 : std::max(std::ilogb(peak) - std::ilogb(largest) + kBias, 0);
    case BlockRule::RoundedUp: {
      const float wanted = peak * (1 / largest);
      return wanted == 0 ? 0 : std::max(exponent_above(wanted) + kBias, 0);
    }
    case BlockRule::TwoLevels:
      return from_float(peak * (tensor.gain * (1.F / 6)), rule.scale(), Rounding::NearestEven,
                        true);
    case BlockRule::Float32: break;
  }
  return from_float(std::max(peak / largest, FLT_MIN), DType::Float32);
}

Bits block_code(const BlockRule& rule, float x, Bits scale, TensorScale tensor,
                std::optional<uint32_t> noise) {
  const float step = to_float({rule.scale(), scale});
  if (std::isnan(step)) return 0;
  const float scaled = rule.kind == BlockRule::Float32 ? x * (1 / step)
                       : rule.kind == BlockRule::TwoLevels
                           ? x * std::min(1 / (step * tensor.stored), FLT_MAX)
                           : x / step;
  return from_float(std::clamp(scaled, -rule.largest(), rule.largest()), rule.code,
                    noise ? Rounding::Stochastic : Rounding::NearestEven, false, noise.value_or(0));
}

float block_value(const BlockRule& rule, Bits code, Bits scale, float tensor_scale) {
  const float steps = to_float({rule.code, code});
  const float step = to_float({rule.scale(), scale});
  const float product = steps * step * tensor_scale;
  const bool is_finite = std::isfinite(steps) && std::isfinite(step) && std::isfinite(tensor_scale);
  return is_finite ? std::clamp(product, -FLT_MAX, FLT_MAX) : product;
}

int64_t swizzled_place(int64_t row, int64_t column, int64_t columns) {
  const int64_t tile = row / 128 * ((columns + 3) / 4) + column / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4;
}

}  // namespace lanewise::verify::oracle
