// The functions that stay single nodes until lowering, so that the CPU runs each as one step.
#pragma once

#include <cstdint>

// X(name, operands). Each is a template in this folder.
#define LANEWISE_FUNCTIONS(X) \
  X(maximum, 2)               \
  X(minimum, 2)               \
  X(clamp, 3)                 \
  X(threshold, 3)             \
  X(leaky_relu, 2)            \
  X(hardshrink, 2)            \
  X(exp, 1)                   \
  X(expm1, 1)                 \
  X(log, 1)                   \
  X(erf, 1)                   \
  X(tanh, 1)                  \
  X(sigmoid, 1)               \
  X(silu, 1)                  \
  X(gelu, 1)                  \
  X(gelu_tanh, 1)             \
  X(exp_of_nonpositive, 1)    \
  X(hardswish, 1)             \
  X(hardsigmoid, 1)           \
  X(exp2, 1)                  \
  X(log2, 1)                  \
  X(log1p, 1)                 \
  X(pow, 2)                   \
  X(sin, 1)                   \
  X(cos, 1)                   \
  X(softplus, 2)              \
  X(mish, 1)                  \
  X(tanh_brief, 1)            \
  X(sigmoid_brief, 1)         \
  X(silu_brief, 1)            \
  X(gelu_brief, 1)            \
  X(gelu_tanh_brief, 1)

// A function's call on the first of the values a, b and c.
#define LANEWISE_CALL_1(name) name(a)
#define LANEWISE_CALL_2(name) name(a, b)
#define LANEWISE_CALL_3(name) name(a, b, c)

namespace lanewise {

enum class Function : uint8_t {
#define LANEWISE_ENUMERATOR(name, operands) name,
  LANEWISE_FUNCTIONS(LANEWISE_ENUMERATOR)
#undef LANEWISE_ENUMERATOR
};

/// The shorter form that serves a float32 result which is at once rounded to 16 or 8 bits.
constexpr Function brief_form(Function function) {
  switch (function) {
    case Function::tanh: return Function::tanh_brief;
    case Function::sigmoid: return Function::sigmoid_brief;
    case Function::silu: return Function::silu_brief;
    case Function::gelu: return Function::gelu_brief;
    case Function::gelu_tanh: return Function::gelu_tanh_brief;
    default: return function;
  }
}

}  // namespace lanewise
