// How one row's tensors are walked together: broadcast, put in memory order, and merged.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/program.h"
#include "lanewise/tensor.h"

namespace lanewise {

/// Sizes or strides, without an allocation.
class Dimensions {
 public:
  Dimensions() = default;
  Dimensions(int rank, int64_t value) : rank_(rank) { std::fill_n(values_.begin(), rank, value); }

  int rank() const { return rank_; }
  int64_t& operator[](int d) { return values_[d]; }
  int64_t operator[](int d) const { return values_[d]; }
  std::span<const int64_t> span() const { return {values_.data(), static_cast<size_t>(rank_)}; }

 private:
  int rank_ = 0;
  std::array<int64_t, kMaxRank> values_;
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

/// Dimensions count from the innermost. With none, every operand is dense.
struct Layout {
  int64_t count = 0;
  std::vector<int64_t> sizes;
  /// For each dimension, every operand's stride.
  std::vector<std::vector<int64_t>> strides;
  /// For each operand, the elements from its address to where the walk starts. Empty if all are 0.
  std::vector<int64_t> starts;

  int rank() const { return static_cast<int>(sizes.size()); }
};

/// Walks in the memory order of `leader`.
Layout lay_out(const Dimensions& shape, std::span<const View> operands, const View& leader);

/// The fastest walk that serves every row. A tiled one reorders the rows' dimensions.
Walk choose_walk(const Program& program, std::span<Layout> rows);

}  // namespace lanewise
