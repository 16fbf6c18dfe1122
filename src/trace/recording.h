// What a body did, kept so that it never runs again for the same dtypes.
#pragma once

#include <span>
#include <vector>

#include "lanewise/kernel.h"
#include "trace/trace.h"

namespace lanewise {

/// The slot of a kernel's parameter in a kernel derived from it, whose scalars start later.
inline int slot_of(int parameter, size_t tensors, int first_scalar) {
  return std::cmp_less(parameter, tensors) ? parameter
                                           : parameter - static_cast<int>(tensors) + first_scalar;
}

/// Every schedule of a kernel and every gradient of it replays this one graph. So they agree, even
/// if the body reads a global that has changed since.
struct Recording : Transcript {
  /// The part of a signature that a body can see: the forms and dtypes of its parameters.
  static Signature key(const Definition& kernel, const Signature& signature, int first_scalar);

  /// Runs the body.
  Recording(const Definition& kernel, const Signature& key, const Trace::Label& label);

  /// Adds the graph to the current trace, whose signature gives the groups their meaning, and
  /// returns the results. The trace's scalars start at slot `first_scalar`, since a derived kernel
  /// has more tensors.
  std::vector<Value> replay(int first_scalar, bool with_effects) const;

  /// The nodes whose widths a part has.
  std::vector<Id> measured() const;

  struct Result {
    Id node;
    Promoted type;
  };

  size_t tensors;
  std::vector<Result> results;
};

}  // namespace lanewise
