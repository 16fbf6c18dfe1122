// The table of block formats, and their formulas in the kernel language.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/enums.h"
#include "formats/blocks.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

using blocks::Facts;
using enum DType;
using Scaling = Facts::Scaling;

constexpr std::array kFormats{
    Facts{"mxfp8", Scaling::PowerOfTwo, Float8E4M3FN, Float8E8M0FNU, 448, 32},
    Facts{"mxfp8_e5m2", Scaling::PowerOfTwo, Float8E5M2, Float8E8M0FNU, 57344, 32},
    Facts{"mxfp4", Scaling::PowerOfTwo, Float4E2M1FN, Float8E8M0FNU, 6, 32},
    Facts{"nvfp4", Scaling::TwoLevels, Float4E2M1FN, Float8E4M3FN, 6, 16},
    Facts{"fp8", Scaling::Float32, Float8E4M3FN, Float32, 448, 128},
    Facts{"fp8_e5m2", Scaling::Float32, Float8E5M2, Float32, 57344, 128},
    Facts{"int8", Scaling::Float32, Int8, Float32, 127, 128},
};
constexpr std::array<std::string_view, 2> kRules{"floor", "rceil"};
constexpr std::array kLayouts{blocks::kPlain, blocks::kSwizzled, blocks::kColumnMajor};

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr int kMantissaBits = 23;

template <class Choices, class Name = std::identity>
const auto& choose(const Choices& choices, std::string_view word, std::string_view operation,
                   std::string_view parameter, Name name = {}) {
  const auto found = std::ranges::find(choices, word, name);
  if (found != choices.end()) return *found;
  std::vector<std::string_view> names;
  for (const auto& choice : choices) names.push_back(std::invoke(name, choice));
  throw ValueError(text(operation, ": ", parameter, " is '", word, "', but must be one of '",
                        join(names, "', '"), "'"));
}

std::string name_of(const Group& block) {
  if (!block.whole_axes().empty()) return block == kRow ? "row" : "an axis other than the last";
  return block.height() == 0 ? text(block.width()) : text(Shape{block.height(), block.width()});
}

/// What a block's largest magnitude decides.
struct Scale {
  Value stored;
  /// What the elements are multiplied by.
  Value inverse;
  /// If not, the block's codes are zero.
  Value is_good;
  Value of_tensor{};
};

// By bits, so that no logarithm rounds, and since 2^-127 is subnormal.
Scale power_of_two(Value peak, const Facts& facts, std::string_view rule) {
  constexpr int kNaNByte = 255;
  Value exponent;
  if (rule == "floor") {
    exponent = max((bitcast(peak, Int32) >> kMantissaBits) - std::ilogb(facts.largest), 0);
  } else {
    const Value bits = bitcast(peak * (1 / facts.largest), Int32);
    const int below_one = (1 << kMantissaBits) - 1;
    exponent = where(bits > 1 << (kMantissaBits - 1), (bits + below_one) >> kMantissaBits, 0);
  }
  const Value is_good = peak <= kLargest;
  return {bitcast(cast(where(is_good, exponent, kNaNByte), UInt8), facts.scale),
          bitcast((2 * 127 - exponent) << kMantissaBits, Float32), is_good};
}

Scale in_float32(Value peak, const Facts& facts) {
  const Value scale = max(peak / facts.largest, std::numeric_limits<float>::min());
  const Value is_good = peak <= kLargest;
  return {where(is_good, scale, kNaN), 1 / scale, is_good};
}

// In TransformerEngine's order, which decides the near-ties.
Scale two_levels(Value x, Value peak, const Facts& facts, Value given) {
  constexpr float kLargestScale = 448;
  const auto at_most_largest = [](Value v) { return where(v > kLargest, kLargest, v); };
  Value gain;
  Value of_tensor;
  Value highest_peak = kLargest;
  if (given.present()) {
    if (!is_float(given.dtype()) && given.strength() != Value::Strength::Number)
      refuse_dtype(given, "must be a float");
    if (given.strength() == Value::Strength::Tensor)
      fail<TypeError>("tensor_scale varies by element, but must be a scalar");
    of_tensor = cast(given, Float32);
    const Value is_usable = (of_tensor > 0) & (of_tensor <= kLargest);
    require(is_usable, given, "must be positive and finite in float32");
    // A bad one on the device cannot be refused, so it gives NaN. Zero does serve for zeros.
    highest_peak = cast(where(is_usable, kLargest, where(of_tensor == 0, 0., -1.)), Float32);
    gain = at_most_largest(1 / abs(of_tensor));
  } else {
    const Value top = cast(amax(abs(where(isfinite(x), x, 0)), Over::Tensor), Float32);
    gain = where(top == 0, 1, at_most_largest(kLargestScale * facts.largest / top));
    of_tensor = 1 / gain;
  }
  const Value is_good = peak <= highest_peak;
  const Value wanted = peak * (gain * (1 / facts.largest));
  const Value scale = cast(where(is_good, wanted, kNaN), facts.scale, {}, true);
  return {scale, at_most_largest(1 / (cast(scale, Float32) * abs(of_tensor))), is_good, of_tensor};
}

BlockFormat for_values(const BlockFormat& format, std::string_view operation) {
  const std::string& kernel = Trace::current().kernel;
  const BlockFormat known =
      blocks::checked(format, kernel == operation ? kernel : text(kernel, ": ", operation));
  if (known.scale_layout != blocks::kPlain) {
    fail<ValueError>("scale_layout is '", known.scale_layout, "', but a kernel's values are plain");
  }
  return known;
}

}  // namespace

BlockFormat blocks::checked(const BlockFormat& format, std::string_view operation) {
  const Facts& facts = choose(kFormats, format.name, operation, "format", &Facts::name);
  const Group usual = Group::block(facts.run);
  const Group block = format.block.value_or(usual);
  const auto refuse_block = [&](const auto&... need) {
    throw ValueError(text(operation, ": block is ", name_of(block), ", but ", need...));
  };
  if (facts.scaling != Scaling::Float32 && block != usual)
    refuse_block(facts.name, " has runs of ", facts.run);
  if (block != kRow && block.width() * std::max<int64_t>(block.height(), 1) < 2)
    refuse_block("must be a row, or a run or a rectangle of several elements");
  const std::string_view rule = choose(kRules, format.scale_rule, operation, "scale_rule");
  if (rule != kRules[0] && facts.scaling != Scaling::PowerOfTwo) {
    throw ValueError(text(operation, ": scale_rule is '", rule, "', but ", facts.name,
                          " is no MX format, and has only one rule"));
  }
  return {facts.name, block, rule,
          choose(kLayouts, format.scale_layout, operation, "scale_layout")};
}

const Facts& blocks::facts_of(const BlockFormat& format) {
  return *std::ranges::find(kFormats, format.name, &Facts::name);
}

std::string blocks::describe(const BlockFormat& format) {
  return text(format.name, " by ", name_of(block_of(format)), " with ", format.scale_layout,
              " scales");
}

BlockValues quantize_blocks(Value x, const BlockFormat& format, Rounding rounding, Value seed,
                            Value tensor_scale) {
  const BlockFormat known = for_values(format, "quantize_blocks");
  const Facts& facts = blocks::facts_of(known);
  const bool is_stochastic = rounding == Rounding::Stochastic;
  if (!is_stochastic && rounding != Rounding::NearestEven) {
    fail<ValueError>("rounding is '", name(rounding),
                     "', but must be 'nearest_even' or 'stochastic'");
  }
  if (!x.present() || !is_float(x.dtype()) || x.dtype() == Float64)
    refuse_dtype(x, "must be a float of up to 32 bits");
  if (tensor_scale.present() && !facts.has_tensor_scale())
    fail<ValueError>("tensor_scale is given, but ", facts.name, " has none");

  const Value exact = detach(cast(x, Float32));
  const Value peak = amax(abs(exact), blocks::block_of(known));
  const Scale scale =
      facts.scaling == Scaling::PowerOfTwo  ? power_of_two(peak, facts, known.scale_rule)
      : facts.scaling == Scaling::TwoLevels ? two_levels(exact, peak, facts, tensor_scale)
                                            : in_float32(peak, facts);
  // Where a cast turns NaN into zero, a bad block costs its elements nothing.
  const bool has_nan = is_float(facts.code) && facts.code != Float4E2M1FN;
  Value scaled = has_nan ? where(scale.is_good, exact * scale.inverse, 0)
                         : exact * where(scale.is_good, scale.inverse, kNaN);
  // A product just below -127 could round to a code that has no opposite.
  if (is_stochastic && is_integer(facts.code)) scaled = max(scaled, -facts.largest);
  const Value codes = cast(scaled, facts.code, rounding, is_float(facts.code),
                           is_stochastic ? random_bits(seed) : Value());
  return {as_bits_of(x, codes), as_bits_of(x, scale.stored), scale.of_tensor};
}

Value dequantize(const BlockValues& given, const BlockFormat& format) {
  const BlockFormat known = for_values(format, "dequantize");
  const Facts& facts = blocks::facts_of(known);
  const Group block = blocks::block_of(known);
  if (!given.codes.present() || given.codes.dtype() != facts.code)
    refuse_dtype(given.codes, text("the codes of ", facts.name, " are ", facts.code));
  if (!given.scales.present() || given.scales.dtype() != facts.scale)
    refuse_dtype(given.scales, text("the scales of ", facts.name, " are ", facts.scale));
  if (given.tensor_scale.present() != facts.has_tensor_scale()) {
    fail<ValueError>(facts.name, facts.has_tensor_scale() ? " needs a" : " has no",
                     " tensor_scale");
  }

  const int slot = given.scales.parameter();
  if (slot >= 0 && block == kRow) Trace::current().by_row.push_back(slot);
  const bool is_loaded = slot >= 0 && block != kRow;
  const Value scale = cast(is_loaded ? per_block(given.scales, block) : given.scales, Float32);
  const Value code = cast(given.codes, Float32);
  Value product = code * scale;
  Value is_finite = isfinite(scale);
  if (facts.has_tensor_scale()) {
    product = product * cast(given.tensor_scale, Float32);
    is_finite = is_finite & isfinite(cast(given.tensor_scale, Float32));
  }
  if (facts.code == Float8E5M2) is_finite = is_finite & isfinite(code);
  return where(is_finite & isinf(product), copysign(kLargest, product), product);
}

}  // namespace lanewise
