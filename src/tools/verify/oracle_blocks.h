// The block formats as docs/blocks.md defines them, a number at a time. They need the default
// floating-point mode.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "lanewise/verify.h"

namespace lanewise::verify::oracle {

/// Written out again, and not read from the library's table, so that a mistake there shows.
struct BlockRule {
  enum Kind : uint8_t { Floor, RoundedUp, TwoLevels, Float32 };

  Kind kind;
  DType code;

  DType scale() const;
  float largest() const;
};

/// nvfp4's: what a block's scale is multiplied by before it is rounded, and the tensor's scale.
struct TensorScale {
  float gain = 1;
  float stored = 1;
};
TensorScale tensor_scale(std::span<const float> tensor, std::optional<float> given);

Bits block_scale(const BlockRule& rule, std::span<const float> block, TensorScale tensor);
/// Stochastic if there is `noise`.
Bits block_code(const BlockRule& rule, float x, Bits scale, TensorScale tensor,
                std::optional<uint32_t> noise);
float block_value(const BlockRule& rule, Bits code, Bits scale, float tensor_scale);

/// Where a swizzled scale lies, among those of a matrix with this many columns.
int64_t swizzled_place(int64_t row, int64_t column, int64_t columns);

float to_float(Element element);
Bits from_float(float value, DType type, Rounding rounding = Rounding::NearestEven,
                bool saturate = false, uint32_t noise = 0);

}  // namespace lanewise::verify::oracle
