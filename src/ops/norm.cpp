#include "lanewise/norm.h"

#include <cmath>

#include "core/shape.h"
#include "core/text.h"
#include "ops/checks.h"
#include "ops/squares.h"

namespace lanewise {
namespace {

enum class Order : uint8_t { One, Two, Infinity, Other };

Value magnitude(Value x) {
  if (!is_float(x.dtype())) refuse_dtype(x, "must be a float");
  return abs(cast(x, accumulator()));
}

/// Relative to the largest magnitude no power overflows, and none that underflows matters.
Value other_norm(Value x, Value ord, Value largest, Over over) {
  const double least = accumulator() == DType::Float64 ? 0x1p-1000 : 0x1p-120;
  const Value ratio = magnitude(x) / largest;
  const Value is_tiny = ratio < least;
  const Value log_ratio =
      log(where(is_tiny, magnitude(x), ratio)) - where(is_tiny, log(largest), 0);
  const Value half_way = exp(log(sum(exp(ord * log_ratio), over)) * (0.5 / ord));
  return where(isfinite(largest) & (largest != 0), largest * half_way * half_way, largest);
}

Value norm_of(Value x, Value order, Value per_tensor, Value ord, Value largest) {
  const Over over = per_tensor ? Over::Tensor : Over::All;
  const Value size = magnitude(x);
  switch (static_cast<Order>(order.constant().value_or(0))) {
    case Order::One: return sum(size, over);
    case Order::Two: return root_of(sum_squares(x, over));
    case Order::Infinity: return amax(size, over);
    default: return other_norm(x, ord, largest, over);
  }
}

Results norm_by(const Kernel& kernel, Tensors tensors, double ord, bool per_tensor,
                const Options& options) {
  if (!(ord > 0)) {
    throw ValueError(
        text(kernel.definition().name, ": ord is ", ord, ", but must be positive or infinite"));
  }
  const auto run = [&](Order order, const Argument& largest, const Options& with) {
    return kernel({tensors, Scalar::constant(static_cast<int>(order)), per_tensor, ord, largest},
                  with);
  };
  if (ord == 1) return run(Order::One, {}, options);
  if (ord == 2) return run(Order::Two, {}, options);
  if (std::isinf(ord)) return run(Order::Infinity, {}, options);
  const Tensor largest = run(Order::Infinity, {}, {.stream = options.stream, .host = options.host});
  return run(Order::Other, per_tensor && tensors.is_list() ? elements_of(largest) : largest,
             options);
}

Kernel norm_kernel(const char* name, const char* tensors) {
  return kernel(name, {tensors}, {"order", "per_tensor", "ord", "largest"}, norm_of);
}

Kernel clip_kernel(const char* name) {
  return kernel(name, {"grads"}, {"max_norm", "total_norm"},
                [](Value grad, Value max_norm, Value total_norm) {
                  expect_trainable(grad);
                  require(max_norm >= 0, max_norm, "must not be negative");
                  assign(grad, grad * clip_factor(max_norm, total_norm));
                });
}

}  // namespace

Results norm(Tensors tensors, double ord, bool per_tensor, const Options& options) {
  static const Kernel measure = norm_kernel("norm", "tensors");
  return norm_by(measure, tensors, ord, per_tensor, options);
}

void clip_grads_with_norm_(Tensors grads, const Argument& max_norm, const Argument& total_norm,
                           const Options& options) {
  static const Kernel clip = clip_kernel("clip_grads_with_norm_");
  clip({grads, max_norm, total_norm}, options);
}

Results clip_grad_norm_(Tensors grads, const Argument& max_norm, double ord,
                        const Options& options) {
  static const Kernel measure = norm_kernel("clip_grad_norm_", "grads");
  static const Kernel clip = clip_kernel("clip_grad_norm_");
  // A refused call writes nothing, so the norm goes to a new tensor.
  if (options.out) throw ValueError("clip_grad_norm_: takes no out; it returns the norm");
  Results total =
      norm_by(measure, grads, ord, false, {.stream = options.stream, .host = options.host});
  clip({grads, max_norm, total}, options);
  return total;
}

void clip_grad_value_(Tensors grads, const Argument& clip_value, const Options& options) {
  static const Kernel clip =
      kernel("clip_grad_value_", {"grads"}, {"clip_value"}, [](Value grad, Value limit) {
        expect_trainable(grad);
        require(limit >= 0, limit, "must not be negative");
        assign(grad, min(max(grad, -limit), limit));
      });
  clip({grads, clip_value}, options);
}

}  // namespace lanewise
