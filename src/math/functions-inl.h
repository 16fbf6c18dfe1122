// The elementary functions, as straight-line templates over a value type.
//
// Included inside a namespace, once per SIMD target and once for the tracer, after <array>, <bit>,
// <cstdint>, <limits> and <type_traits>. So these files have no guard and no namespace.
//
// Beside its operators, a value type has `seldom<f>(condition, x, usual)`. That is
// `select(condition, f(x), usual)`, for a costly f that is better left out where no lane needs it.
//
// A float32 error stated here is the worst over all inputs; a float64 error is sampled. The
// `_brief` functions serve float32 results that are at once rounded to 16 bits or fewer. In the
// negative tail of sigmoid, silu and gelu, a result under 1e-30 may lie nearer to zero.

// clang-format off
#include "math/coefficients-inl.h"
#include "math/approximation-inl.h"
#include "math/exp-inl.h"
#include "math/log-inl.h"
#include "math/pow-inl.h"
#include "math/trigonometry-inl.h"
#include "math/erf-inl.h"
#include "math/activations-inl.h"
// clang-format on
