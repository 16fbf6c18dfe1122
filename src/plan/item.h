// One place of a call's lists: its shape, and the shapes of what it reads and writes.
#pragma once

#include <vector>

#include "plan/arguments.h"
#include "plan/layout.h"

namespace lanewise {

class Item {
 public:
  /// Broadcasts the inputs, but for those that `recording` reads by blocks. If it has parts, the
  /// last axis is left to those, and here is that of the widest input.
  void read(const Arguments& arguments, size_t position, const Recording& recording);

  /// Adds to a signature what groups and gradients need to know of the shapes.
  void add_shapes(const Arguments& arguments, const Recording& recording, bool is_derived,
                  Signature& into) const;

  /// Checks the shapes of the tensors that take no part in broadcasting, and describes the new
  /// ones.
  void fit(Arguments& arguments, const Schedule& schedule, bool is_first) const;

  /// A slot's tensor, as it is walked. One that is matched by size has the first input's layout.
  View view(const Arguments& arguments, int slot) const;

  /// The slot of a tensor that is matched by size, and has another shape than the item; or -1.
  int reshaped_slot(const Arguments& arguments, const Schedule& schedule) const;

  /// The tensor whose memory order the elements follow.
  View leader(const Arguments& arguments, const Schedule& schedule) const;

  /// The slots that were broadcast.
  const std::vector<int>& slots() const { return slots_; }

  size_t position = 0;
  Dimensions shape;

 private:
  template <class Visitor>
  void for_each_matched(const Arguments& arguments, const Schedule& schedule, Visitor visit) const;
  void check_sizes(const Arguments& arguments, const Schedule& schedule) const;
  void fit_by_blocks(const Arguments& arguments, int slot, const Use& use) const;
  void fit_written(const Arguments& arguments, int slot, Extents block, int64_t width) const;
  void check_fits(const Arguments& arguments) const;
  void expect_shape(const Arguments& arguments, int slot, std::span<const int64_t> wanted) const;
  void describe_result(Arguments& arguments, int slot, const Result& result) const;

  /// The tensors that were broadcast, and their slots.
  std::vector<View> inputs_;
  std::vector<int> slots_;
  /// Whether the first input gives the shape, and the others need only have its size.
  bool is_by_size_ = false;
};

}  // namespace lanewise
