// The one place where a call turns to PyTorch's autograd or compiler.
#pragma once

#include <optional>
#include <span>

#include "objects.h"

namespace lanewise {

/// A call on tensors, with its arguments matched to a kernel's parameters.
struct KernelCall {
  const Kernel& kernel;
  /// The tensors, and then the scalars.
  std::span<const nb::handle> arguments;
  /// These two may be None.
  nb::handle out;
  nb::handle skip_if;
  /// Whether the kernel's result is to be written to its first argument, as by `relu_`.
  bool in_place = false;
};

/// The call's result, if any of its objects needs PyTorch; otherwise the caller launches it.
/// `callable` is the function or kernel that was called.
std::optional<nb::object> turn_to_pytorch(nb::handle callable, const KernelCall& call);

}  // namespace lanewise
