// The Highway targets that are built, and the choice among them. Include this before Highway.
#pragma once

// Older x86 targets round a fused multiply-add twice, and SVE's vectors cannot be class members.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
// Only the headers are used, so that a wheel needs no libhwy. Highway's assertions would.
#define HWY_IS_DEBUG_BUILD 0

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cpu/steps.h"
#include "ir/machine_type.h"
#include "math/format.h"
#include "math/function_list.h"

/// One target's copy of a function.
#define LANEWISE_ON_TARGET(target, function)                                           \
  (std::array<decltype(HWY_CHOOSE_FALLBACK(function)), kTargetCount>{                  \
      HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_NEON(function), \
      HWY_CHOOSE_FALLBACK(function)}[static_cast<int>(target)])
