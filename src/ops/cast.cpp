#include "lanewise/cast.h"

#include <cstdint>
#include <limits>

namespace lanewise {
namespace {

template <class Enum>
Scalar constant(Enum choice) {
  return Scalar::constant(static_cast<int64_t>(choice));
}

template <class Enum>
Enum chosen(Value constant) {
  return static_cast<Enum>(constant.constant().value_or(0));
}

/// Seeds of either sign share one trace.
Argument as_signed(const Argument& seed) {
  if (seed.is_list()) return seed;
  const Scalar& number = seed.scalars()[0];
  return number.dtype == DType::UInt64 ? Argument(static_cast<int64_t>(number.bits)) : seed;
}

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

}  // namespace

Results cast(Tensors x, DType dtype, std::optional<Rounding> rounding, bool saturate,
             const Argument& seed, const Options& options) {
  // One constant holds the three choices: each argument of a call costs host time.
  constexpr int kModes = kRoundingCount + 1;
  static const Kernel run =
      kernel("cast", {"x"}, {"choices", "seed"}, [](Value x, Value choices, Value seed) {
        const int all = chosen<int>(choices);
        const int mode = all / 2 % kModes;
        const auto rounding = static_cast<Rounding>(mode);
        return cast(x, static_cast<DType>(all / 2 / kModes),
                    mode == kRoundingCount ? std::nullopt : std::optional(rounding), all % 2 != 0,
                    rounding == Rounding::Stochastic ? random_bits(seed) : Value());
      });
  const int mode = rounding ? static_cast<int>(*rounding) : kRoundingCount;
  const int choices = (static_cast<int>(dtype) * kModes + mode) * 2 + (saturate ? 1 : 0);
  return run(
      {x, constant(choices), rounding == Rounding::Stochastic ? as_signed(seed) : Argument()},
      options);
}

Results bitcast(Tensors x, DType dtype, const Options& options) {
  static const Kernel run = kernel("bitcast", {"x"}, {"dtype"}, [](Value x, Value dtype) {
    return bitcast(x, chosen<DType>(dtype));
  });
  return run({x, constant(dtype)}, options);
}

Value join_words(Value high, Value low) {
  const Value upper = word(high) << 32;
  return bitcast(upper | word(low), DType::Float64);
}

Results join_words(const Argument& high, const Argument& low, const Options& options) {
  static const Kernel run = kernel("join_words", {"high", "low"},
                                   [](Value high, Value low) { return join_words(high, low); });
  return run({high, low}, options);
}

std::pair<Value, Value> split_words(Value x) {
  if (x.dtype() != DType::Float64) refuse_dtype(x, "must be float64");
  const Value bits = bitcast(x, DType::UInt64);
  return {cast(bits >> 32, DType::UInt32), cast(bits, DType::UInt32)};
}

Results split_words(Tensors x, Tensors high, Tensors low, const Options& options) {
  static const Kernel run = kernel("split_words", {"x"}, [](Value x) { return split_words(x); });
  if (options.out) throw ValueError("split_words: has two results, so out must be a pair");
  return run(std::array{Argument(x)}, std::array{high, low}, options);
}

}  // namespace lanewise
