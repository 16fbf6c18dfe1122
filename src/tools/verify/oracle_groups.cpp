#include "tools/verify/oracle_groups.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

namespace lanewise::verify::oracle {
namespace {

using Terms = std::span<const float>;

/// The left branch is the largest complete tree that leaves the right one a term.
float tree(Terms terms) {  // NOLINT(misc-no-recursion)
  if (terms.size() == 1) return terms[0];
  const size_t left = std::bit_floor(terms.size() - 1);
  return tree(terms.first(left)) + tree(terms.subspan(left));
}

bool is_below(float a, float b) { return a < b || (a == b && std::signbit(a) && !std::signbit(b)); }

bool has_nan(Terms terms) {
  return std::ranges::any_of(terms, [](float term) { return std::isnan(term); });
}

/// Reduces each row of a block, and then what the rows gave.
Matrix by_blocks(const Matrix& x, Sides block, float (*reduce)(Terms)) {
  return Matrix(blocks_in(x.sides, block), [&](int64_t down, int64_t across) {
    const int64_t top = down * block.height;
    const int64_t left = across * block.width;
    const int64_t width = std::min(block.width, x.sides.width - left);
    std::vector<float> rows;
    for (int64_t row = top; row < std::min(top + block.height, x.sides.height); ++row) {
      rows.push_back(reduce(Terms(x.values).subspan(row * x.sides.width + left, width)));
    }
    return reduce(rows);
  });
}

}  // namespace

Matrix sums(const Matrix& x, Sides block) {
  return by_blocks(x, block, [](Terms terms) { return tree(terms) + 0.F; });
}

Matrix largest(const Matrix& x, Sides block) {
  return by_blocks(x, block, [](Terms terms) {
    return has_nan(terms) ? NAN : std::ranges::max(terms, is_below);
  });
}

Matrix smallest(const Matrix& x, Sides block) {
  return by_blocks(x, block, [](Terms terms) {
    return has_nan(terms) ? NAN : std::ranges::min(terms, is_below);
  });
}

Matrix means(const Matrix& sums, Sides whole, Sides block) {
  return Matrix(sums.sides, [&](int64_t down, int64_t across) {
    const int64_t height = std::min(block.height, whole.height - down * block.height);
    const int64_t width = std::min(block.width, whole.width - across * block.width);
    return sums(down, across) / static_cast<float>(height * width);
  });
}

Matrix column_sums(const Matrix& x) {
  const Matrix bands = by_blocks(
      x, {32, 1}, [](Terms terms) { return std::accumulate(terms.begin(), terms.end(), 0.F); });
  return sums(bands, {bands.sides.height, 1});
}

}  // namespace lanewise::verify::oracle
