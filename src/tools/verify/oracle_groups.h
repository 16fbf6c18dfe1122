// Reductions over rows, blocks and columns as docs/numerics.md defines them, an element at a time.
// They need the default floating-point mode.
#pragma once

#include <cstdint>
#include <vector>

namespace lanewise::verify {

struct Sides {
  int64_t height;
  int64_t width;
};

struct Matrix {
  Sides sides;
  /// Row after row.
  std::vector<float> values;

  /// `element(row, column)` gives each value.
  template <class Formula>
  Matrix(Sides sides, Formula element) : sides(sides) {
    for (int64_t row = 0; row < sides.height; ++row) {
      for (int64_t column = 0; column < sides.width; ++column) {
        values.push_back(element(row, column));
      }
    }
  }

  float operator()(int64_t row, int64_t column) const { return values[row * sides.width + column]; }
};

/// How many blocks cover a matrix. The last ones may be short.
constexpr Sides blocks_in(Sides whole, Sides block) {
  return {(whole.height + block.height - 1) / block.height,
          (whole.width + block.width - 1) / block.width};
}

namespace oracle {

// One value for each block. A row is a block of height 1, and a column one of width 1.

/// By the balanced tree over neighbours: along each row of a block, and then down them.
Matrix sums(const Matrix& x, Sides block);
/// NaN if an element is. The negative zero is below the positive one.
Matrix largest(const Matrix& x, Sides block);
Matrix smallest(const Matrix& x, Sides block);
/// Each of `sums` over the number of its terms.
Matrix means(const Matrix& sums, Sides whole, Sides block);

/// Rows in order within each band, and the bands by the tree. For fewer than 2^25 elements.
Matrix column_sums(const Matrix& x);

}  // namespace oracle
}  // namespace lanewise::verify
