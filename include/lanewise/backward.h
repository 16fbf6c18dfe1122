// The gradients of any kernel.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "lanewise/kernel.h"

namespace lanewise {

/// Gives a gradient for each parameter that `wanted` names, in that order:
///
///     lw::Tensor y = rms_norm({x, weight, 1e-6});
///     lw::Results grads = lw::backward(rms_norm, {x, weight, 1e-6}, {dy}, {"x", "weight"});
///
/// `arguments` are those of the forward call, with the values that they had before it. `gradients`
/// has an entry for each result, of its shape; a default Tensors, or a default Tensor in a list,
/// stands for a result that was not used.
///
/// A gradient has its parameter's shape, dtype and layout, and is a list if that is. Where the
/// parameter was broadcast or shared by a list, it has been summed. It is a default Tensor for an
/// entry that is no float tensor, and for an item none of whose results was used. Gradients that
/// are equal, as both of `x + y` are, may be one tensor.
Results backward(const Kernel& kernel, std::span<const Argument> arguments,
                 std::span<const Tensors> gradients, std::span<const std::string_view> wanted,
                 const Options& options = {});

inline Results backward(const Kernel& kernel, std::initializer_list<Argument> arguments,
                        std::initializer_list<Tensors> gradients,
                        std::initializer_list<std::string_view> wanted,
                        const Options& options = {}) {
  return backward(kernel, std::span(arguments), std::span(gradients), std::span(wanted), options);
}

}  // namespace lanewise
