// The kernels of a step: a rule's formula, with unscaling, clipping and storage around it.
#pragma once

#include <array>

#include "formats/storage.h"
#include "lanewise/step.h"

namespace lanewise {

/// The scalars that the step adds after a rule's. A call has them as Arguments, and a trace as
/// Values. Any may be absent, but for the three flags and the seed.
template <class T>
struct StepScalars {
  // As in StepOptions.
  T max_grad_norm{}, scale{}, found_inf{}, grad_norm{}, skipped{}, skipped_steps{};
  // From its Precision, PrecisionState and Shards.
  T stochastic{}, seed{}, master_weights{}, step{}, weights{}, offsets{};
  /// What the measuring kernel has left: the gradients' sums of squares, and a copy of
  /// `skipped_steps`.
  std::array<T, 3> sums{};
  T skipped_before{};
  /// Whether any parameter of over two dimensions is shown as a matrix.
  T flattened{};

  /// Calls `visit(name, scalar)` in the order of the kernel's parameters.
  template <class Visitor>
  void for_each(Visitor visit) {
    visit("max_grad_norm", max_grad_norm);
    visit("scale", scale);
    visit("found_inf", found_inf);
    visit("grad_norm", grad_norm);
    visit("skipped", skipped);
    visit("skipped_steps", skipped_steps);
    visit("stochastic", stochastic);
    visit("seed", seed);
    visit("master_weights", master_weights);
    visit("step", step);
    visit("weights", weights);
    visit("offsets", offsets);
    for (T& sum : sums) visit("sums", sum);
    visit("skipped_before", skipped_before);
    visit("flattened", flattened);
  }
};

/// Of (grads; scale, weights, skipped_steps). It gives StepScalars' `sums`, and then
/// `skipped_before` if there is a count.
Kernel measure_kernel(const Rule& rule);

/// Of the rule's tensors, the masters and the coded lists; then of the rule's scalars, the
/// StepScalars, and a list of sums for each of the rule's norms.
Kernel update_kernel(const Rule& rule);

/// Of the same arguments: the second pass of a rule with norms.
Kernel finish_kernel(const Rule& rule);

}  // namespace lanewise
