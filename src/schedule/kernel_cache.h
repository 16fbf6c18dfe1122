// What a kernel keeps from call to call.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/lock.h"
#include "lanewise/kernel.h"
#include "plan/fit.h"
#include "schedule/schedule.h"
#include "trace/recording.h"

namespace lanewise {

// A call's slots are the kernel's tensors, its scalars, skip_if, and then the results.
inline int skip_slot(const Definition& kernel) {
  return static_cast<int>(kernel.tensors.size() + kernel.scalars.size());
}
inline int first_result_slot(const Definition& kernel) { return skip_slot(kernel) + 1; }

/// A result in the current trace.
struct Output {
  /// Absent for a gradient that this item does not have.
  Value value;
  Domain domain;
  /// For a gradient: the slot whose shape and layout it has.
  int like = -1;
};

/// What a backward pass must be given, beside the shapes and the numbers of the forward's call.
struct Needs {
  /// By parameter of the forward: whether it reads the values.
  std::vector<bool> values;
  /// Whether it follows the memory order that the forward did, as noise does.
  bool layout = false;
};

/// The maps are guarded by setup_mutex().
struct Kernel::Cache {
  explicit Cache(Definition definition);

  /// Without a body if the kernel is derived.
  Definition definition;
  /// Tells kernels apart, even where one has been freed and another took its address.
  uint64_t serial;

  /// The kernel that a user wrote: this one, or the one from which it is derived. A derived kernel
  /// takes the root's tensors, a layout, the incoming gradients, and then the root's scalars.
  Cache* root = this;
  /// In place of a derived kernel's body. It takes the first slot of the current trace's scalars.
  std::function<std::vector<Output>(int first_scalar)> derive;

  std::map<Signature, Recording> recordings;
  std::map<std::pair<Signature, Variant>, std::shared_ptr<const Schedule>> schedules;
  /// By the number of results and the parameters that want a gradient.
  std::map<std::pair<size_t, std::vector<bool>>, std::unique_ptr<Cache>> backwards;
  /// For a derived kernel: see needs_of. By the schedule of the forward pass, and whether it has
  /// lists.
  std::map<std::pair<const Schedule*, bool>, Needs> needs;
  /// For a layer: what its tensors' shapes must be, beside the first one's. Empty otherwise.
  std::vector<Fit> fits;
  /// The kernel for each pattern of quantized operands.
  std::map<std::string, Kernel> variants;

  bool is_derived() const { return root != this; }
  /// The tensors that broadcast to an item's shape. In a derived kernel the layout follows them.
  int inputs() const { return static_cast<int>(root->definition.tensors.size()); }
};

/// No lock is held during `make`, which may run Python. If two threads race, the first wins.
template <class Map, class Make>
const auto* find_or_make(Map& map, const typename Map::key_type& key, const Make& make) {
  {
    const std::scoped_lock lock(setup_mutex());
    if (const auto known = map.find(key); known != map.end()) return &std::as_const(known->second);
  }
  auto made = make();
  const std::scoped_lock lock(setup_mutex());
  return &std::as_const(map.try_emplace(key, std::move(made)).first->second);
}

/// What the root's body does for a signature of `kernel`. It runs now if it has not yet.
const Recording& recording_for(Kernel::Cache& kernel, const Signature& signature,
                               const Trace::Label& label);

/// Adds a kernel's computation to the current trace, whose scalars start at `first_scalar`.
std::vector<Output> add_formula(Kernel::Cache& kernel, int first_scalar, bool with_effects);

std::shared_ptr<const Schedule> schedule_for(Kernel::Cache& kernel, const Signature& signature,
                                             Variant variant, const Trace::Label& label);

}  // namespace lanewise
