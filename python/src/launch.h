// A kernel's call on Python's objects, as PyTorch's autograd does not see it.
#pragma once

#include <functional>
#include <span>

#include "caller.h"
#include "lanewise/quantized.h"
#include "tracing.h"

namespace lanewise {

/// Tells autograd of the parameters that the body assigns to.
class KernelCaller : public Caller {
 public:
  KernelCaller(std::span<const nb::handle> arguments, Gradients gradients)
      : Caller(gradients), arguments_(arguments) {}

  /// Scales that vary by channel come between a plan's tensors and its scalars.
  void shift_scalars(size_t first_scalar, size_t shift) {
    first_scalar_ = first_scalar;
    shift_ = shift;
  }

  /// Called once the body is traced, and before anything is written.
  void before_run(std::function<void()> check) { check_ = std::move(check); }

  void run(Plan& plan, Stream stream) override;

 private:
  std::span<const nb::handle> arguments_;
  size_t first_scalar_ = 0;
  size_t shift_ = 0;
  std::function<void()> check_;
};

/// One parameter's object. An error names the kernel and the parameter.
Argument lend_argument(Caller& caller, const Definition& kernel, size_t slot, nb::handle object);
std::vector<Argument> lend_arguments(Caller& caller, const Definition& kernel,
                                     std::span<const nb::handle> objects);

/// May refuse the places of a call, knowing what the body returns.
using PlaceCheck = std::function<void(std::span<const Operand>)>;

/// Gives what the call returns. `out` is None, a place, or a tuple with a place or None for each
/// result. `made` gets the new tensors.
nb::object launch(const Kernel& kernel, std::span<const nb::handle> arguments, nb::handle out,
                  nb::handle skip_if, Results* made = nullptr, const PlaceCheck& check = {});

/// A body's TypeError, in the form that the planner looks for when it guesses an empty list's
/// dtype.
struct BodyTypeError : TypeError {
  std::exception_ptr original = std::current_exception();
  BodyTypeError() : TypeError("a kernel's body raised a TypeError") {}
};

/// Calls a function that may run a body, and lets the body's own error through.
template <class Function>
auto with_body_errors(const Function& function) {
  try {
    return function();
  } catch (const BodyTypeError& error) {
    std::rethrow_exception(error.original);
  }
}

}  // namespace lanewise
