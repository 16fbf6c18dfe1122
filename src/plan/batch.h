// The items of a call that share a signature, and the numbers that they need.
#pragma once

#include <cstdint>
#include <memory>

#include "plan/arguments.h"

namespace lanewise {

struct Batch {
  /// Its signature without the shapes, and what the body does for that.
  Signature types;
  const Recording* recording;
  Signature signature;
  /// Its first item.
  size_t position;

  std::shared_ptr<const Schedule> schedule{};
  /// For each buffer of the schedule, its region of the scratch memory.
  Recycled<int> regions{};
  /// One item from each of the batch's sets, whose scalars stand for the set's.
  Recycled<size_t> sets{};
  /// Each set's host words, one set after another.
  Recycled<uint64_t> host_words{};

  /// Gives the number, within the batch, of the set of its next item.
  size_t add(const Arguments& arguments, size_t item);

  /// Computes `host_words` from this call's scalars, and checks the kernel's requirements.
  void evaluate_numbers(const Arguments& arguments);
};

}  // namespace lanewise
