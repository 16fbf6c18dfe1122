// A call in two halves, checking and launching: for runtimes, bindings and optimizers.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lanewise/kernel.h"

namespace lanewise {

/// Makes a tensor for result `result` at place `index`, as `wanted` describes it, and returns its
/// address.
using Allocator = std::function<void*(size_t result, size_t index, const View& wanted)>;

struct Call {
  std::span<const Argument> arguments{};
  /// Empty, or a place for each result. Results without one come from `allocate`.
  std::span<const Tensors> out{};
  Tensors skip_if{};
  /// Splits the lists into runs of these sizes. A list of scalars then has one for each run.
  std::span<const size_t> groups{};
  Allocator allocate{};
};

/// A checked call. Bound again to tensors of the same dtypes and layouts, it only takes their
/// addresses and the new numbers, and allocates nothing. One thread uses a plan at a time.
class Plan {
 public:
  Plan();
  ~Plan();
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;

  /// Checks every argument, and traces and compiles what is new. Writes nothing.
  void bind(const Kernel& kernel, const Call& call);

  /// Launches the bound call on `stream`, without waiting for a GPU.
  void run(Stream stream = {});

  Device device() const;
  /// The elements of all the tensors in one list.
  int64_t elements() const;
  /// Whether the call writes to a parameter in place.
  bool writes(size_t parameter) const;
  size_t results() const;
  /// Whether a result is a list, or else one tensor.
  bool is_list(size_t result) const;

  /// The source that a back end would compile for each launch of the bound call. It needs no
  /// device of that back end. `target` picks a generation of them, such as "sm_75".
  std::vector<std::string> emit(std::string_view backend, std::string_view target = {}) const;

  class State;
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

/// This thread's plan for a kernel, lent until the end of the scope.
class KeptPlan {
 public:
  explicit KeptPlan(const Kernel& kernel);
  ~KeptPlan();
  KeptPlan(const KeptPlan&) = delete;
  KeptPlan& operator=(const KeptPlan&) = delete;

  Plan& operator*() { return *plan_; }
  Plan* operator->() { return plan_.get(); }

 private:
  std::unique_ptr<Plan>& shelf_;
  std::unique_ptr<Plan> plan_;
};

}  // namespace lanewise
