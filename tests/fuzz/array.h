// The oracle for groups and parts: what value.h says of them, in plain loops over doubles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

namespace oracle {

using Sizes = std::vector<int64_t>;

/// The side of a group that takes a whole axis.
inline constexpr int64_t kWhole = std::numeric_limits<int32_t>::max();

/// Visits each index of a shape, in row-major order.
template <class Visitor>
void for_each_index(const Sizes& shape, Visitor visit) {
  if (std::ranges::count(shape, 0) > 0) return;
  Sizes index(shape.size());
  for (size_t d = 1; d > 0;) {
    visit(index);
    for (d = shape.size(); d > 0 && ++index[d - 1] == shape[d - 1]; --d) index[d - 1] = 0;
  }
}

/// A value for each group of a tensor's elements. With sides of 1, for each element.
class Array {
 public:
  Array(Sizes shape, Sizes sides, double fill)
      : shape_(std::move(shape)), sides_(std::move(sides)) {
    size_t count = 1;
    for (size_t d = 0; d < shape_.size(); ++d) {
      grid_.push_back(sides_[d] == kWhole ? 1 : (shape_[d] + sides_[d] - 1) / sides_[d]);
      count *= grid_[d];
    }
    values_.assign(count, fill);
  }
  explicit Array(const Sizes& shape) : Array(shape, Sizes(shape.size(), 1), 0) {}

  const Sizes& shape() const { return shape_; }
  const Sizes& sides() const { return sides_; }
  /// Its shape as a result.
  const Sizes& grid() const { return grid_; }

  /// The value of the group that holds an element.
  double& at(const Sizes& element) { return values_[place_of(element)]; }
  double at(const Sizes& element) const { return values_[place_of(element)]; }

  /// Visits each group's place in the grid, and its first element.
  template <class Visitor>
  void for_each_group(Visitor visit) const {
    Sizes first(shape_.size());
    for_each_index(grid_, [&](const Sizes& cell) {
      for (size_t d = 0; d < cell.size(); ++d) first[d] = cell[d] * sides_[d];
      visit(cell, first);
    });
  }

 private:
  size_t place_of(const Sizes& element) const {
    size_t place = 0;
    for (size_t d = 0; d < grid_.size(); ++d) place = place * grid_[d] + element[d] / sides_[d];
    return place;
  }

  Sizes shape_;
  Sizes sides_;
  Sizes grid_;
  std::vector<double> values_;
};

/// `a` has the shape, and the finer groups.
template <class Function>
Array combine(Array a, const Array& b, Function function) {
  a.for_each_group([&](const Sizes& /*cell*/, const Sizes& first) {
    a.at(first) = function(a.at(first), b.at(first));
  });
  return a;
}

inline Array operator+(const Array& a, const Array& b) { return combine(a, b, std::plus()); }
inline Array operator-(const Array& a, const Array& b) { return combine(a, b, std::minus()); }

template <class Function>
Array fold(const Array& x, const Sizes& sides, double first_value, Function function) {
  Array folded(x.shape(), sides, first_value);
  x.for_each_group([&](const Sizes& /*cell*/, const Sizes& first) {
    folded.at(first) = function(folded.at(first), x.at(first));
  });
  return folded;
}

/// `width` elements of each row, from `start` on, `step` apart.
inline Array slice(const Array& x, int64_t start, int64_t step, int64_t width) {
  Sizes shape = x.shape();
  shape.back() = width;
  Array part(shape);
  for_each_index(shape, [&](const Sizes& index) {
    Sizes from = index;
    from.back() = start + index.back() * step;
    part.at(index) = x.at(from);
  });
  return part;
}

inline std::vector<Array> split(const Array& x, int64_t count, bool interleaved) {
  const int64_t width = x.shape().back() / count;
  std::vector<Array> parts;
  for (int64_t k = 0; k < count; ++k)
    parts.push_back(interleaved ? slice(x, k, count, width) : slice(x, k * width, 1, width));
  return parts;
}

inline Array concat(const std::vector<Array>& parts, bool interleaved) {
  Sizes shape = parts[0].shape();
  shape.back() = 0;
  for (const Array& part : parts) shape.back() += part.grid().back();
  Array joined(shape);
  int64_t start = 0;
  for (const Array& part : parts) {
    part.for_each_group([&](Sizes to, const Sizes& first) {
      to.back() = start + to.back() * (interleaved ? std::ssize(parts) : 1);
      joined.at(to) = part.at(first);
    });
    start += interleaved ? 1 : part.grid().back();
  }
  return joined;
}

}  // namespace oracle
