// A trace, split by where each part is cheapest to compute.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/backend.h"
#include "ir/program.h"
#include "lanewise/kernel.h"
#include "trace/trace.h"

namespace lanewise {

// A call's slots are the kernel's tensors, its scalars, skip_if, and then the results.
inline int skip_slot(const Definition& kernel) {
  return static_cast<int>(kernel.tensors.size() + kernel.scalars.size());
}
inline int first_result_slot(const Definition& kernel) { return skip_slot(kernel) + 1; }

/// What a column of a table holds for each row.
struct Column {
  enum class Source : uint8_t {
    Slot,      // the address of the row's tensor
    Position,  // the row's place in the list
    Carried,   // the address of what the prologue leaves for the row
    Partials,  // the address of the row's partial results of one reduction
  };
  Source source;
  int index = 0;

  bool operator==(const Column&) const = default;
};

/// One launch's program, all but its walk.
struct Stage {
  Program program;
  std::vector<Column> columns;
  mutable std::map<std::pair<const Runtime*, Walk>, std::shared_ptr<const Executable>> compiled;
};

struct Result {
  enum class Kind : uint8_t { Elements, PerTensor, Total };
  Kind kind;
  DType dtype;
};

struct Reduction {
  Op op;
  DType type;

  bool operator==(const Reduction&) const = default;
};

struct Stages {
  /// Evaluated on the host for each group of rows. It stores the group's words, and after them a
  /// condition and its subject for each requirement.
  Graph numbers;
  int group_words = 0;
  struct Check {
    int parameter;
    DType type;
    std::string need;
  };
  std::vector<Check> checks;

  /// Once for each tensor, before its elements.
  std::optional<Stage> prologue;
  int carried_bytes = 0;
  std::optional<Stage> elements;
  std::vector<Reduction> reductions;
  /// Add up the partial results of `elements`, and write what depends on them.
  std::optional<Stage> subtotals;
  std::optional<Stage> totals;

  std::vector<Result> results;
  /// By slot.
  std::vector<bool> written;
  /// A scalar that the rows would race for, unless there is only one; or -1.
  int contested = -1;
};

struct Signature {
  std::vector<ArgumentType> types;
  DType accumulator;

  auto operator<=>(const Signature&) const = default;
};

struct Kernel::Cache {
  Definition definition;
  uint64_t serial;
  std::map<Signature, std::shared_ptr<const Stages>> traced;
  /// The kernel for each pattern of quantized operands.
  std::map<std::string, Kernel> variants{};
};

/// Traces a kernel, once for each signature.
std::shared_ptr<const Stages> stages_for(const Kernel& kernel, const Signature& signature,
                                         const Trace::Label& label);

}  // namespace lanewise
