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

/// Where the true value is under 1e-30, anything between it and zero will do.
template <class T>
bool fades_out(T result, T exact) {
  return std::abs(exact) < T(1e-30L) && std::min<T>(exact, 0) <= result &&
         result <= std::max<T>(exact, 0);
}

}  // namespace lanewise::verify
