// Norms, losses, gates and rotations over the last axis. Each comes for a kernel's values, and for
// tensors or lists of them.
//
// They compute in float32, or in float64, and round once to their first argument's dtype. For a
// gradient, give `backward` a kernel that calls the form for values.
#pragma once

#include <string_view>
#include <utility>

#include "lanewise/kernel.h"

namespace lanewise {

/// x / sqrt(mean(x^2) + eps) * (weight + offset)
Value rms_norm(Value x, Value weight = {}, Value eps = 1e-6, Value offset = {});
/// The norm of the rounded x + residual, and that sum.
std::pair<Value, Value> rms_norm(Value x, Value weight, Value eps, Value offset, Value residual);

struct RmsNormOptions {
  Scalar offset = 0;
  /// With this, the call has a second result: the sum.
  Tensors residual{};
  /// Where the sum goes; without it, to new tensors. It may be `residual`.
  Tensors sum{};
};
Results rms_norm(Tensors x, Tensors weight = {}, const Argument& eps = 1e-6,
                 const RmsNormOptions& own = {}, const Options& options = {});

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
Value layer_norm(Value x, Value weight = {}, Value bias = {}, Value eps = 1e-5);
Results layer_norm(Tensors x, Tensors weight = {}, Tensors bias = {}, const Argument& eps = 1e-5,
                   const Options& options = {});

Value softmax(Value x);
Results softmax(Tensors x, const Options& options = {});
Value log_softmax(Value x);
Results log_softmax(Tensors x, const Options& options = {});
/// The last axis stays, with size 1.
Value logsumexp(Value x);
Results logsumexp(Tensors x, const Options& options = {});

/// The loss is float32 for narrower logits, and NaN for a target out of range. `reduction` is
/// "mean", "sum" or "none". With `softcap`, the logits are first softcap * tanh(logits / softcap).
///
/// Here `target` has one element for each row, so its last axis has size 1.
Value cross_entropy(Value logits, Value target, Value ignore_index = -100,
                    std::string_view reduction = "mean", Value label_smoothing = {},
                    Value softcap = {});

struct CrossEntropyOptions {
  Scalar ignore_index = -100;
  std::string_view reduction = "mean";
  Scalar label_smoothing = 0;
  Scalar softcap{};
};
/// Here `target` has the logits' shape without the last axis, as the losses of "none" do. The mean
/// or the sum is over all of a list. It allocates a few numbers for each 1,024 logits, which a
/// kernel that calls the form for values does not.
Results cross_entropy(Tensors logits, Tensors target, const CrossEntropyOptions& own = {},
                      const Options& options = {});

/// silu(gate) * up. Without `up`, the two are the halves of gate's last axis.
Value swiglu(Value gate, Value up = {});
Results swiglu(Tensors gate, Tensors up = {}, const Options& options = {});

/// The same with gelu.
Value geglu(Value gate, Value up = {}, std::string_view approximate = "tanh");
Results geglu(Tensors gate, Tensors up = {}, std::string_view approximate = "tanh",
              const Options& options = {});

/// Turns pairs of elements: the halves of the part that the tables are as wide as, or neighbours if
/// `interleaved`. The rest of each row passes through.
Value rope(Value x, Value cos, Value sin, bool interleaved = false);
Results rope(Tensors x, Tensors cos, Tensors sin, bool interleaved = false,
             const Options& options = {});

}  // namespace lanewise
