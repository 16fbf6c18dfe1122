// What a grouped stage's graph asks of a GPU's threads, whatever the sizes of its items.
#pragma once

#include "schedule/schedule.h"

namespace lanewise {

struct Workload {
  explicit Workload(const Stage& stage);

  /// The narrowest of its blocks, and the widest short one or zero, as log2.
  int narrowest_block = Extents::kWhole;
  int widest_run = 0;
  /// The words of all its column sums, for one column.
  int column_words = 0;
  /// Whether instructions limit its speed, rather than memory, as in the update of 8-bit state.
  bool has_much_arithmetic = false;
  /// It has no rows, squares or columns.
  bool has_only_runs = false;
  /// It has only runs and little arithmetic, and stores elements of a byte at most.
  bool only_quantizes = false;
};

}  // namespace lanewise
