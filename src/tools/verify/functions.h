// What the oracle's functions, their bounds and the screen share.
#pragma once

#include <algorithm>
#include <cmath>

#include "lanewise/verify.h"

namespace lanewise::verify {

/// The true value for a float of up to 32 bits.
double exact_value(Function function, float x, float a, float b);

/// The error that lanewise promises not to exceed, in ULP. Zero for a function that is exact.
double ulp_bound(Function function, DType type);

/// Whether the call's `a` is a second operand.
constexpr bool is_binary(Function function) {
  return function == Function::Copysign || function == Function::Pow;
}

/// Whether its negative tail may fade out. The others keep their bound down to the subnormals.
constexpr bool may_fade(Function function) { return function <= Function::Erf; }

/// Where the true value is under 1e-30, anything between it and zero will do.
template <class T>
bool fades_out(T result, T exact) {
  return std::abs(exact) < T(1e-30L) && std::min<T>(exact, 0) <= result &&
         result <= std::max<T>(exact, 0);
}

}  // namespace lanewise::verify
