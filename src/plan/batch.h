// The rows of a call that share a signature, and the numbers that they need.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plan/arguments.h"
#include "plan/layout.h"
#include "schedule/stages.h"

namespace lanewise {

struct Batch {
  struct Row {
    size_t position;
    /// Counted within the batch.
    size_t group;
    int64_t count;
  };

  Signature signature;
  std::shared_ptr<const Stages> stages;
  std::vector<Row> rows{};
  /// For each row that has elements.
  std::vector<Layout> layouts{};
  /// A row from each of the batch's groups.
  std::vector<size_t> group_rows{};
  /// Each group's words, one group after another.
  std::vector<uint64_t> numbers{};

  /// Checks a row's shapes, describes its new tensors, and lays it out.
  void add_row(Arguments& arguments, size_t position);

  /// Computes `numbers` from this call's scalars, and checks the kernel's requirements.
  void evaluate_numbers(const Arguments& arguments);
};

}  // namespace lanewise
