// A kernel, as lanewise._autograd holds it.
#pragma once

#include <span>
#include <vector>

#include "objects.h"

namespace lanewise {

struct Formula {
  /// The function or kernel that was called. A kernel's body lives no longer than that.
  nb::object owner;
  Kernel kernel;
  /// Null, or the keywords by which a built-in function chose this kernel, such as a dtype.
  nb::object choices{};
};

/// The entries of a list or a tuple; of anything else, itself.
inline std::span<PyObject* const> entries_of(const nb::handle& argument) {
  if (!is_sequence(argument)) return {reinterpret_cast<PyObject* const*>(&argument), 1};
  return {PySequence_Fast_ITEMS(argument.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(argument.ptr()))};
}

/// A module of lanewise._autograd, which imports PyTorch.
inline nb::object autograd_module(const char* name) {
  return nb::module_::import_((std::string("lanewise._autograd.") + name).c_str());
}

/// Runs a kernel in whichever way its arguments need: as a node of autograd, in a compiler's trace,
/// or plainly. Gives a tensor, a list or None for each result.
std::vector<nb::object> run_in_any_mode(const Formula& formula,
                                        std::span<const nb::handle> arguments);

/// Runs a kernel, and makes its results those of a node of autograd. `trace` is None, or else the
/// _autograd.launch.Trace of a call on stand-ins, and then nothing runs.
std::vector<nb::object> record(const Formula& formula, std::span<const nb::handle> arguments,
                               nb::handle skip_if, nb::handle trace);

void bind_identity(nb::module_& module);
void bind_node(nb::module_& module);
void bind_outline(nb::module_& module);

}  // namespace lanewise
