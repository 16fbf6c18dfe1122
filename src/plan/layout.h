// How one item's tensors are walked together: broadcast, put in memory order, and merged.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ir/program.h"
#include "lanewise/tensor.h"

namespace lanewise {

/// Sizes or strides, without an allocation.
class Dimensions {
 public:
  Dimensions() = default;
  Dimensions(int rank, int64_t value) : rank_(rank) { std::fill_n(values_.begin(), rank, value); }

  explicit Dimensions(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
    std::ranges::copy(values, values_.begin());
  }

  int rank() const { return rank_; }
  /// Counted from the last; 1 for one that it lacks.
  int64_t axis(int axis) const { return axis < rank_ ? values_[rank_ - 1 - axis] : 1; }
  void push_back(int64_t value) { values_[rank_++] = value; }
  int64_t& operator[](int d) { return values_[d]; }
  int64_t operator[](int d) const { return values_[d]; }
  std::span<const int64_t> span() const { return {values_.data(), static_cast<size_t>(rank_)}; }

 private:
  int rank_ = 0;
  // A fold of columns adds one.
  std::array<int64_t, kMaxRank + 1> values_;
};

/// Widens `shape` to take in a tensor. False if the two do not broadcast.
bool broadcast(Dimensions& shape, const View& view);

/// A tensor's stride along a dimension of a broadcast shape: zero where it repeats.
inline int64_t stride_along(const View& view, int rank, int d) {
  const int own = d - (rank - view.rank);
  return own < 0 || view.shape[own] == 1 ? 0 : view.strides[own];
}

/// Dense strides for a new tensor, in the order of the first input that does not repeat.
Dimensions strides_like(const Dimensions& shape, std::span<const View> inputs);

/// The shape with rows of this length, unless that is kAnyWidth.
inline Dimensions with_width(Dimensions shape, int64_t width) {
  if (width != kAnyWidth && shape.rank() > 0) shape[shape.rank() - 1] = width;
  return shape;
}

/// The shape of a tensor with one element for each group.
Dimensions grid_of(const Dimensions& shape, Extents group);

/// The dimensions from the innermost in memory; row-major for a tensor that repeats, or for none.
using Order = std::array<int, kMaxRank + 1>;
Order memory_order(const Dimensions& shape, const View* view);

/// Dimensions count from the innermost. With none, every operand is dense.
struct Layout {
  int64_t count = 0;
  Recycled<int64_t> sizes{};
  /// For each dimension, every operand's stride.
  Recycled<Recycled<int64_t>> strides{};
  /// For each operand, the elements from its address to where the walk starts. Empty if all are 0.
  Recycled<int64_t> starts{};

  // For a grouped stage: see Program::Cut. `band` is zero unless the stage sums columns.
  int64_t height = 0;
  int64_t planes = 0;
  int64_t band = 0;

  int rank() const { return static_cast<int>(sizes.size()); }
  /// Adds a dimension outside the others, or lengthens the last one if every stride allows that.
  void add_dimension(int64_t size, Recycled<int64_t> operand_strides, bool may_merge);
  bool needs_64_bits() const;
};

/// Walks in the memory order of `leader`.
Layout lay_out(const Dimensions& shape, std::span<const View> operands, const View& leader);

/// The fastest flat walk that serves every item. One in patches reorders their dimensions.
Walk choose_walk(const Program& program, std::span<Layout> items);

}  // namespace lanewise
