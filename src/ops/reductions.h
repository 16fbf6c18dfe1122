// The reductions as operations, for C++'s functions and for Python's.
#pragma once

#include <array>
#include <variant>

#include "lanewise/kernel.h"

namespace lanewise::ops {

struct Reduction {
  using Span = std::variant<Over, Group>;

  const char* name;
  const char* doc;
  Value (*over_tensors)(Value, Over);
  Value (*over_group)(Value, const Group&);

  Value operator()(Value x, const Span& span) const;
  /// Of one tensor parameter. It lives as long as the process.
  const Kernel& kernel(const Span& span) const;
};

inline constexpr std::array<Reduction, 4> kReductions{{
    {"sum", "The sum, by a tree that is the same on every device", sum, sum},
    {"mean", "The sum over the count", mean, mean},
    {"amax", "The largest element, or NaN if there is one", amax, amax},
    {"amin", "The smallest element, or NaN if there is one", amin, amin},
}};

}  // namespace lanewise::ops
