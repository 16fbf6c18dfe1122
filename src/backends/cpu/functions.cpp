// The steps for named functions: the templates of src/math on vectors.
#include "backends/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/functions.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lanewise::cpu::HWY_NAMESPACE {
namespace {

#include "backends/cpu/simd-inl.h"

#if HWY_COMPILER_CLANG
/// Clang 14 takes `x < 0 ? -0.0 : x` for a maximum, and so turns 0 into -0. It cannot see the same
/// in the sign of x, which serves since `low` is never positive.
template <class T>
Simd<T> zero_below(Simd<T> x, T low) {
  return select(x < low, bit_cast<T>(bit_cast<WordOf<T>>(x) & std::bit_cast<WordOf<T>>(T(-0.0))),
                x);
}
#endif

/// Out of line, so that a step holds one copy of it and not one for each vector of a pack.
template <auto Slow, class T>
HWY_NOINLINE HWY_FLATTEN void apply_apart(Simd<T>& x) {
  x = Slow(x);
}

template <auto Slow, class T>
Simd<T> seldom(typename Simd<T>::Mask condition, Simd<T> x, Simd<T> usual) {
  if (HWY_LIKELY(hn::AllFalse(hn::ScalableTag<WordOf<T>>(), condition.raw))) return usual;
  Simd<T> result = x;
  apply_apart<Slow>(result);
  return select(condition, result, usual);
}

#include "math/functions-inl.h"
#include "math/piecewise-inl.h"

#define LANEWISE_LANES(name, operands)                            \
  struct name##_lanes {                                           \
    template <class... V>                                         \
    static auto apply(V... values) -> decltype(name(values...)) { \
      return name(values...);                                     \
    }                                                             \
  };
LANEWISE_FUNCTIONS(LANEWISE_LANES)
#undef LANEWISE_LANES

template <class Lanes, int kOperands, class T, class... In>
constexpr StepFunction step_for() {
  if constexpr (sizeof...(In) < kOperands) {
    return step_for<Lanes, kOperands, T, T, In...>();
  } else if constexpr (kHasSimd && requires(Simd<In>... values) { Lanes::apply(values...); }) {
    return simd_step<Lanes, T, In...>;
  } else {
    return nullptr;
  }
}

}  // namespace

StepFunction find_function(Function function, bool wide) {
  switch (function) {
#define LANEWISE_CASE(name, operands)                        \
  case Function::name:                                       \
    return wide ? step_for<name##_lanes, operands, double>() \
                : step_for<name##_lanes, operands, float>();
    LANEWISE_FUNCTIONS(LANEWISE_CASE)
#undef LANEWISE_CASE
  }
  return nullptr;
}

}  // namespace lanewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanewise::cpu {

StepFunction function_step(Target target, const Node& call) {
  return LANEWISE_ON_TARGET(target, find_function)(static_cast<Function>(call.imm),
                                                   call.type == DType::Float64);
}

}  // namespace lanewise::cpu
#endif
