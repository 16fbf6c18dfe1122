// Casts and views of bits: their formulas, their rows of the registry, and their forms for tensors.
#include "lanewise/cast.h"

#include <cstdint>
#include <limits>

#include "core/enums.h"
#include "ops/registry.h"
#include "trace/trace.h"

namespace lanewise {
namespace {

Value word(Value x) {
  if (x.strength() == Value::Strength::Number && is_integer(x.dtype())) {
    require(
        (x >= std::numeric_limits<int32_t>::min()) & (x <= std::numeric_limits<uint32_t>::max()), x,
        "must fit 32 bits");
  } else if (x.dtype() != DType::Int32 && x.dtype() != DType::UInt32) {
    refuse_dtype(x, "must be int32 or uint32");
  }
  return cast(cast(x, DType::UInt32), DType::UInt64);
}

std::vector<Value> cast_formula(std::span<const Value> in, const ops::Choices& choices) {
  const auto [dtype, mode, saturate] = choices;
  std::optional<Rounding> rounding;
  if (mode != ops::kDefaultRounding) rounding = static_cast<Rounding>(mode);
  const Value noise = rounding == Rounding::Stochastic ? random_bits(in[1]) : Value();
  return {cast(in[0], static_cast<DType>(dtype), rounding, saturate != 0, noise)};
}

std::vector<Value> bitcast_formula(std::span<const Value> in, const ops::Choices& choices) {
  return {as_bits_of(in[0], bitcast(in[0], static_cast<DType>(choices[0])))};
}

std::vector<Value> split_formula(std::span<const Value> in, const ops::Choices& /*choices*/) {
  const auto [high, low] = split_words(in[0]);
  return {as_bits_of(in[0], high), as_bits_of(in[0], low)};
}

}  // namespace

Value join_words(Value high, Value low) {
  const Value upper = word(high) << 32;
  return bitcast(upper | word(low), DType::Float64);
}

std::pair<Value, Value> split_words(Value x) {
  if (x.dtype() != DType::Float64) refuse_dtype(x, "must be float64");
  const Value bits = bitcast(x, DType::UInt64);
  return {cast(bits >> 32, DType::UInt32), cast(bits, DType::UInt32)};
}

std::vector<ops::Operation> ops::casts() {
  using Kind = Parameter::Kind;
  const Parameter x{"x", Kind::Tensor};
  return {
      {.name = "cast",
       .doc = "Converts with one rounding: 'nearest_even', 'toward_zero', 'up', 'down' or "
              "'stochastic'. The default is toward zero for integers and nearest-even otherwise.",
       .parameters = {x,
                      {"dtype", Kind::DType, {}, "bfloat16"},
                      {"rounding", Kind::Rounding, kNoValue},
                      {"saturate", Kind::Flag, false},
                      {"seed", Kind::Seed, 0}},
       .formula = cast_formula},
      {.name = "bitcast",
       .doc = "A copy of the bits, as another type of the same size.",
       .parameters = {x, {"dtype", Kind::DType, {}, "int32"}},
       .formula = bitcast_formula,
       .is_differentiable = false},
      {.name = "join_words",
       .doc = "The float64 with these 32-bit halves.",
       .parameters = {{"high", Kind::TensorOrNumber, {}, "uint32"},
                      {"low", Kind::TensorOrNumber, {}, "uint32"}},
       .formula = formula<2, Value (*)(Value, Value)>(join_words),
       .is_differentiable = false},
      {.name = "split_words",
       .doc = "The high and the low half of a float64, as uint32.",
       .parameters = {{"x", Kind::Tensor, {}, "float64"}},
       .formula = split_formula,
       .results = 2,
       .is_differentiable = false},
  };
}

Results cast(Tensors x, DType dtype, std::optional<Rounding> rounding, bool saturate,
             const Argument& seed, const Options& options) {
  static const ops::Entry& entry = ops::find("cast");
  check_enum(dtype, kDTypeCount, "cast: dtype");
  if (rounding) check_enum(*rounding, kRoundingCount, "cast: rounding");
  const int mode = rounding ? static_cast<int>(*rounding) : ops::kDefaultRounding;
  const Kernel& run = entry.with({static_cast<int>(dtype), mode, saturate ? 1 : 0}).kernel();
  return rounding == Rounding::Stochastic ? run({x, ops::as_seed(seed)}, options)
                                          : run({x}, options);
}

Results bitcast(Tensors x, DType dtype, const Options& options) {
  static const ops::Entry& entry = ops::find("bitcast");
  check_enum(dtype, kDTypeCount, "bitcast: dtype");
  return entry.with({static_cast<int>(dtype)}).kernel()({x}, options);
}

Results join_words(const Argument& high, const Argument& low, const Options& options) {
  static const Kernel& run = detail::built_in_kernel("join_words");
  return run({high, low}, options);
}

Results split_words(Tensors x, Tensors high, Tensors low, const Options& options) {
  static const Kernel& run = detail::built_in_kernel("split_words");
  if (options.out) throw ValueError("split_words: has two results, so out must be a pair");
  return run(std::array{Argument(x)}, std::array{high, low}, options);
}

}  // namespace lanewise
