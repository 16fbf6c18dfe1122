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
  /// For a call such as `relu_`: the kernel that writes the result to its first argument instead.
  const Kernel* twin = nullptr;
  /// For a built-in function: an object for each of its own parameters, choices included.
  std::span<const nb::handle> given{};
};

/// The call's result, if any of its objects needs PyTorch; otherwise the caller launches it.
/// `callable` is the function or kernel that was called.
std::optional<nb::object> turn_to_pytorch(nb::handle callable, const KernelCall& call);

}  // namespace lanewise
