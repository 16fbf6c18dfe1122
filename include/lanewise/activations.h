// Activations. Each comes for a kernel's values, for tensors, and in place.
//
// `x` is a tensor, a Quantized, or a list of either. A quantized `x` gives codes of the same scale
// and zero point, unless `out` brings others.
#pragma once

#include <string_view>

#include "lanewise/quantized.h"

namespace lanewise {

/// Raises to `min`, then lowers to `max`. One of them may be left out; both may broadcast.
Value clamp(Value x, Value min = {}, Value max = {});
OperandResults clamp(const Operand& x, const Argument& min = {}, const Argument& max = {},
                     const OperandOptions& options = {});
void clamp_(const Operand& x, const Argument& min = {}, const Argument& max = {},
            const Options& options = {});

/// clamp, but it refuses min_val > max_val.
Value hardtanh(Value x, Value min_val = -1, Value max_val = 1);
OperandResults hardtanh(const Operand& x, const Argument& min_val = -1, const Argument& max_val = 1,
                        const OperandOptions& options = {});
void hardtanh_(const Operand& x, const Argument& min_val = -1, const Argument& max_val = 1,
               const Options& options = {});

/// `value` where x <= threshold, and x elsewhere.
Value threshold(Value x, Value threshold, Value value);
OperandResults threshold(const Operand& x, const Argument& threshold, const Argument& value,
                         const OperandOptions& options = {});
void threshold_(const Operand& x, const Argument& threshold, const Argument& value,
                const Options& options = {});

/// max(x, 0)
Value relu(Value x);
OperandResults relu(const Operand& x, const OperandOptions& options = {});
void relu_(const Operand& x, const Options& options = {});

/// clamp(x, 0, 6)
Value relu6(Value x);
OperandResults relu6(const Operand& x, const OperandOptions& options = {});
void relu6_(const Operand& x, const Options& options = {});

/// x where x > 0, and x * negative_slope elsewhere.
Value leaky_relu(Value x, Value negative_slope = 0.01);
OperandResults leaky_relu(const Operand& x, const Argument& negative_slope = 0.01,
                          const OperandOptions& options = {});
void leaky_relu_(const Operand& x, const Argument& negative_slope = 0.01,
                 const Options& options = {});

/// 0 where |x| <= |lambd|, and x elsewhere.
Value hardshrink(Value x, Value lambd = 0.5);
OperandResults hardshrink(const Operand& x, const Argument& lambd = 0.5,
                          const OperandOptions& options = {});
void hardshrink_(const Operand& x, const Argument& lambd = 0.5, const Options& options = {});

/// |x|. The lowest signed integer stays as it is. value.h has the form for kernels.
OperandResults abs(const Operand& x, const OperandOptions& options = {});
void abs_(const Operand& x, const Options& options = {});

/// x * hardsigmoid(x)
Value hardswish(Value x);
OperandResults hardswish(const Operand& x, const OperandOptions& options = {});
void hardswish_(const Operand& x, const Options& options = {});

/// clamp(x + 3, 0, 6) / 6
Value hardsigmoid(Value x);
OperandResults hardsigmoid(const Operand& x, const OperandOptions& options = {});
void hardsigmoid_(const Operand& x, const Options& options = {});

/// x * Phi(x), with Phi from erf if `approximate` is "none", and from tanh if it is "tanh".
Value gelu(Value x, std::string_view approximate = "none");
OperandResults gelu(const Operand& x, std::string_view approximate = "none",
                    const OperandOptions& options = {});
void gelu_(const Operand& x, std::string_view approximate = "none", const Options& options = {});

/// x * sigmoid(x)
Value silu(Value x);
OperandResults silu(const Operand& x, const OperandOptions& options = {});
void silu_(const Operand& x, const Options& options = {});

/// 1 / (1 + e^-x). New codes have the scale 1/256, and cover [0, 1).
Value sigmoid(Value x);
OperandResults sigmoid(const Operand& x, const OperandOptions& options = {});
void sigmoid_(const Operand& x, const Options& options = {});

/// New codes have the scale 1/128, and cover [-1, 1).
Value tanh(Value x);
OperandResults tanh(const Operand& x, const OperandOptions& options = {});
void tanh_(const Operand& x, const Options& options = {});

/// log(1 + e^(beta x)) / beta, or x where beta * x > threshold.
Value softplus(Value x, Value beta = 1.0, Value threshold = 20.0);
OperandResults softplus(const Operand& x, const Argument& beta = 1.0,
                        const Argument& threshold = 20.0, const OperandOptions& options = {});
void softplus_(const Operand& x, const Argument& beta = 1.0, const Argument& threshold = 20.0,
               const Options& options = {});

/// x where x > 0, and alpha (e^x - 1) elsewhere.
Value elu(Value x, Value alpha = 1.0);
OperandResults elu(const Operand& x, const Argument& alpha = 1.0,
                   const OperandOptions& options = {});
void elu_(const Operand& x, const Argument& alpha = 1.0, const Options& options = {});

/// x * tanh(softplus(x))
Value mish(Value x);
OperandResults mish(const Operand& x, const OperandOptions& options = {});
void mish_(const Operand& x, const Options& options = {});

/// log(sigmoid(x))
Value logsigmoid(Value x);
OperandResults logsigmoid(const Operand& x, const OperandOptions& options = {});
void logsigmoid_(const Operand& x, const Options& options = {});

}  // namespace lanewise
