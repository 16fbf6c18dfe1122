// Activations and elementary functions, from the C library in a wider type, and their bounds.
#include <cmath>
#include <limits>
#include <numbers>
#include <stdexcept>
#include <type_traits>

#include "core/enums.h"
#include "tools/verify/format.h"
#include "tools/verify/functions.h"

namespace lanewise::verify {
namespace {

struct Facts {
  std::string_view name;
  /// The bound on its error in float32. Zero if it is exact.
  int ulps = 0;
  /// Whether it also takes integers, because it only chooses among its operands.
  bool only_selects = false;
};

/// In the order of the enumerators.
constexpr std::array<Facts, kFunctionCount> kFacts{{
    {"clamp", 0, true},
    {"hardtanh", 0, true},
    {"threshold", 0, true},
    {"relu", 0, true},
    {"relu6", 0, true},
    {"leaky_relu", 0},
    {"hardshrink", 0, true},
    {"abs", 0, true},
    {"hardswish", 4},
    {"hardsigmoid", 4},
    {"gelu", 4},
    {"gelu_tanh", 4},
    {"silu", 4},
    {"sigmoid", 3},
    {"tanh", 3},
    {"exp", 3},
    {"expm1", 3},
    {"log", 3},
    {"erf", 3},
    {"exp2", 3},
    {"log2", 3},
    {"log1p", 3},
    {"sin", 3},
    {"cos", 3},
    {"softplus", 4},
    {"elu", 4},
    {"mish", 4},
    {"logsigmoid", 4},
    {"trunc", 0},
    {"isinf", 0},
    {"nan_to_num", 0},
    {"copysign", 0},
    {"pow", 4},
    {"sqrt", 0},
}};

const Facts& facts_of(Function function) {
  return kFacts[detail::index_of(function, kFunctionCount, "function")];
}

template <class T>
T clamp(T x, T min, T max) {
  if (std::isnan(min) || std::isnan(max)) return NAN;
  const T y = x < min ? min : x;
  return y > max ? max : y;
}

/// x * gate, where a closed gate wins over an infinite x.
template <class T>
T gated(T x, T gate) {
  return gate == 0 ? std::copysign(T{1}, x) * gate : x * gate;
}

template <class T>
T sigmoid(T x) {
  return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x));
}

template <class T>
T hardsigmoid(T x) {
  return clamp<T>(x + 3, 0, 6) / 6;
}

/// (1 + tanh(u)) / 2, as sigmoid(2u), which does not cancel in the tail.
template <class T>
T tanh_gate(T x) {
  const T scale = std::numbers::sqrt2_v<T> * std::numbers::inv_sqrtpi_v<T>;
  return sigmoid(2 * scale * (x + T(0.044715L) * x * x * x));
}

template <class T>
T softplus(T x) {
  return x > 0 ? x + std::log1p(std::exp(-x)) : std::log1p(std::exp(x));
}

/// The type whose results are judged in T.
template <class T>
using Judged = std::conditional_t<std::is_same_v<T, Real>, double, float>;

template <class T>
T nan_to_num(T x, T nan, T posinf) {
  if (std::isinf(x)) return x > 0 ? posinf : std::numeric_limits<Judged<T>>::lowest();
  return std::isnan(x) ? nan : x;
}

template <class T>
T apply(Function function, T x, T a, T b) {
  // Only the last few functions can make a number of a NaN.
  if (std::isnan(x) && function < Function::Isinf) return x;
  switch (function) {
    case Function::Clamp:
    case Function::Hardtanh: return clamp(x, a, b);
    case Function::Threshold: return x <= a ? b : x;
    case Function::Relu: return clamp<T>(x, 0, INFINITY);
    case Function::Relu6: return clamp<T>(x, 0, 6);
    case Function::LeakyRelu: return x > 0 ? x : gated(x, a);
    case Function::Hardshrink: return std::abs(x) <= std::abs(a) ? 0 : x;
    case Function::Abs: return std::abs(x);
    case Function::Hardswish: return gated(x, hardsigmoid(x));
    case Function::Hardsigmoid: return hardsigmoid(x);
    case Function::Gelu: return gated(x, std::erfc(-x / std::numbers::sqrt2_v<T>) / 2);
    case Function::GeluTanh: return gated(x, tanh_gate(x));
    case Function::Silu: return gated(x, sigmoid(x));
    case Function::Sigmoid: return sigmoid(x);
    case Function::Tanh: return std::tanh(x);
    case Function::Exp: return std::exp(x);
    case Function::Expm1: return std::expm1(x);
    case Function::Log: return std::log(x);
    case Function::Erf: return std::erf(x);
    case Function::Exp2: return std::exp2(x);
    case Function::Log2: return std::log2(x);
    case Function::Log1p: return std::log1p(x);
    case Function::Sin: return std::sin(x);
    case Function::Cos: return std::cos(x);
    case Function::Softplus: return Judged<T>(a * x) > b ? x : softplus(a * x) / a;
    case Function::Elu: return x > 0 ? x : a * std::expm1(x);
    case Function::Mish: return gated(x, std::tanh(softplus(x)));
    case Function::Logsigmoid: return -softplus(-x);
    case Function::Trunc: return std::trunc(x);
    case Function::Isinf: return std::isinf(x) ? 1 : 0;
    case Function::NanToNum: return nan_to_num(x, a, b);
    case Function::Copysign: return std::copysign(x, a);
    case Function::Pow: return std::pow(x, a);
    // A wider root of a double would round twice.
    case Function::Sqrt: return std::sqrt(static_cast<double>(x));
  }
  throw std::invalid_argument("evaluate: unknown function");
}

Expected evaluate_integer(const Call& call, Element input) {
  if (!facts_of(call.function).only_selects) {
    throw std::invalid_argument(std::string(name(call.function)) + ": the input is " +
                                std::string(lanewise::name(input.type)) + ", but must be a float");
  }
  // The most negative integer has no opposite, and wraps to itself.
  const Real x = value_of(input);
  if (call.function == Function::Abs && x == limits_of(input.type).lowest) return exactly(input);
  return nearest(apply(call.function, x, call.a, call.b), input.type);
}

}  // namespace

std::string_view name(Function function) { return facts_of(function).name; }

double ulp_bound(Function function, DType type) {
  const int in_float32 = facts_of(function).ulps;
  if (in_float32 == 0 || type == DType::Float32) return in_float32;
  return type == DType::Float64 ? 4 : 1;
}

double exact_value(Function function, float x, float a, float b) {
  return function == Function::LeakyRelu ? apply(function, x, a, b)
                                         : apply<double>(function, x, a, b);
}

Expected oracle::evaluate(const Call& call, Element input) {
  check_enum(call.function, kFunctionCount, "function");
  if (!is_float(input.type)) return evaluate_integer(call, input);

  if (call.function == Function::NanToNum && value_of(input) == -kInfinity) {
    return nearest(limits_of(input.type).lowest, input.type);
  }

  // Scalars and leaky_relu's product are rounded to the compute type first.
  const bool multiplies = call.function == Function::LeakyRelu;
  if (input.type == DType::Float64) {
    const double x = value_of(input), a = call.a, b = call.b;
    return nearest(multiplies ? apply(call.function, x, a, b) : apply<Real>(call.function, x, a, b),
                   input.type);
  }
  const float x = value_of(input), a = call.a, b = call.b;
  return nearest(exact_value(call.function, x, a, b), input.type);
}

}  // namespace lanewise::verify
