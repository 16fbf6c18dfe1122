// Sums, means and extremes of tensors. value.h has the same for kernels, and says what they give.
#pragma once

#include "lanewise/kernel.h"

namespace lanewise {

Results sum(Tensors x, Over over = Over::All, const Options& options = {});
Results mean(Tensors x, Over over = Over::All, const Options& options = {});
Results amax(Tensors x, Over over = Over::All, const Options& options = {});
Results amin(Tensors x, Over over = Over::All, const Options& options = {});

/// An axis that is reduced stays, with size 1. Blocks give one element each.
Results sum(Tensors x, const Group& group, const Options& options = {});
Results mean(Tensors x, const Group& group, const Options& options = {});
Results amax(Tensors x, const Group& group, const Options& options = {});
Results amin(Tensors x, const Group& group, const Options& options = {});

}  // namespace lanewise
