#include "plan/layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "core/shape.h"

namespace lanewise {
namespace {

using Order = std::array<int, kMaxRank>;

bool repeats(const View& view, const Dimensions& shape) {
  for (int d = 0; d < shape.rank(); ++d) {
    if (shape[d] > 1 && stride_along(view, shape.rank(), d) == 0) return true;
  }
  return false;
}

/// The dimensions from the innermost in memory. Those of size 1 keep their places.
Order memory_order(const Dimensions& shape, const View* view) {
  const int rank = shape.rank();
  Order order{};
  for (int i = 0; i < rank; ++i) order[i] = rank - 1 - i;
  if (view == nullptr || repeats(*view, shape)) return order;
  const auto stride = [&](int i) { return std::abs(stride_along(*view, rank, order[i])); };
  for (int i = 0; i < rank; ++i) {
    for (int j = i + 1; j < rank; ++j) {
      if (stride(j) != 0 && stride(j) < stride(i)) std::swap(order[i], order[j]);
    }
  }
  return order;
}

bool is_dense(const View& view, const Dimensions& shape, const Order& order) {
  int64_t expected = 1;
  for (int i = 0; i < shape.rank(); ++i) {
    const int d = order[i];
    if (shape[d] != 1 && stride_along(view, shape.rank(), d) != expected) return false;
    expected *= shape[d];
  }
  return true;
}

bool is_dense(const Layout& row, int operand) {
  int64_t expected = 1;
  for (int d = 0; d < row.rank(); ++d) {
    if (row.strides[d][operand] != expected) return false;
    expected *= row.sizes[d];
  }
  return true;
}

/// Whether runs along dimension `along` are contiguous and start at multiples of their length.
bool has_runs(const Layout& row, int operand, int along, int length) {
  if (row.strides[along][operand] != 1 || row.sizes[along] % length != 0) return false;
  for (int d = 0; d < row.rank(); ++d) {
    if (d != along && row.strides[d][operand] % length != 0) return false;
  }
  return true;
}

Access access_of(const Layout& row, int operand, const Walk& walk) {
  if (!walk.tiled && is_dense(row, operand)) return Access::Dense;
  if (has_runs(row, operand, 0, walk.vector)) return Access::Vector;
  const auto is_zero = [&](const auto& strides) { return strides[operand] == 0; };
  const bool whole_runs = walk.tiled || row.sizes[0] % walk.vector == 0;
  if (whole_runs ? is_zero(row.strides[0]) : std::ranges::all_of(row.strides, is_zero)) {
    return Access::Splat;
  }
  return walk.tiled && has_runs(row, operand, 1, walk.vector) ? Access::Transposed : Access::Gather;
}

std::vector<Access> common_access(std::span<const Layout> rows, int operands, const Walk& walk) {
  std::vector<Access> common;
  for (int operand = 0; operand < operands; ++operand) {
    common.push_back(rows.empty() ? Access::Dense : access_of(rows[0], operand, walk));
    for (const Layout& row : rows) {
      if (access_of(row, operand, walk) != common.back()) common.back() = Access::Gather;
    }
  }
  return common;
}

/// A long dimension along which an operand is contiguous, although it is not along the first.
std::optional<int> transposed_dimension(const Layout& row) {
  constexpr int kShortestSide = 16;
  for (int d = 1; d < row.rank() && row.sizes[0] >= kShortestSide; ++d) {
    for (size_t k = 0; k < row.strides[d].size() && row.sizes[d] >= kShortestSide; ++k) {
      if (row.strides[d][k] == 1 && std::abs(row.strides[0][k]) > 1) return d;
    }
  }
  return {};
}

bool needs_64_bits(const Layout& row, int operands) {
  constexpr int64_t kLimit = (int64_t{1} << 31) - (1 << 20);  // room for a chunk past the end
  for (int operand = 0; operand < operands; ++operand) {
    int64_t reach = 0;
    for (int d = 0; d < row.rank(); ++d) {
      reach += (row.sizes[d] - 1) * std::abs(row.strides[d][operand]);
    }
    if (reach >= kLimit) return true;
  }
  return row.count >= kLimit;
}

}  // namespace

bool broadcast(Dimensions& shape, const View& view) {
  Dimensions wider(std::max<int>(shape.rank(), view.rank), 1);
  for (int i = 1; i <= wider.rank(); ++i) {
    const int64_t a = i <= shape.rank() ? shape[shape.rank() - i] : 1;
    const int64_t b = i <= view.rank ? view.shape[view.rank - i] : 1;
    if (a != b && a != 1 && b != 1) return false;
    wider[wider.rank() - i] = a == 1 ? b : a;
  }
  shape = wider;
  return true;
}

Dimensions strides_like(const Dimensions& shape, std::span<const View> inputs) {
  const auto model =
      std::ranges::find_if(inputs, [&](const View& v) { return !repeats(v, shape); });
  const Order order = memory_order(shape, model == inputs.end() ? nullptr : &*model);
  Dimensions strides(shape.rank(), 1);
  for (int i = 1; i < shape.rank(); ++i) {
    strides[order[i]] = strides[order[i - 1]] * std::max<int64_t>(shape[order[i - 1]], 1);
  }
  return strides;
}

Layout lay_out(const Dimensions& shape, std::span<const View> operands, const View& leader) {
  Layout row;
  row.count = count_of(shape.span()).value_or(0);
  const Order order = memory_order(shape, &leader);
  const auto dense = [&](const View& view) { return is_dense(view, shape, order); };
  if (row.count == 0 || (dense(leader) && std::ranges::all_of(operands, dense))) return row;

  row.starts.resize(operands.size());
  for (int i = 0; i < shape.rank(); ++i) {
    const int d = order[i];
    if (shape[d] == 1) continue;
    const bool backward = stride_along(leader, shape.rank(), d) < 0;
    bool merges = row.rank() > 0;
    std::vector<int64_t> strides;
    for (size_t k = 0; k < operands.size(); ++k) {
      const int64_t stride = stride_along(operands[k], shape.rank(), d);
      row.starts[k] += backward ? (shape[d] - 1) * stride : 0;
      strides.push_back(backward ? -stride : stride);
      merges = merges && strides[k] == row.strides.back()[k] * row.sizes.back();
    }
    if (merges) {
      row.sizes.back() *= shape[d];
    } else {
      row.sizes.push_back(shape[d]);
      row.strides.push_back(std::move(strides));
    }
  }
  return row;
}

Walk choose_walk(const Program& program, std::span<Layout> rows) {
  constexpr int kVectorBytes = 16;
  const int operands = static_cast<int>(program.operands.size());
  const bool order_matters = program.has_reductions() || program.graph.contains(Op::IndexLow);
  Walk walk;
  walk.tiled = !rows.empty() && !order_matters && std::ranges::all_of(rows, [](const Layout& row) {
    return transposed_dimension(row).has_value();
  });
  if (walk.tiled) {
    for (Layout& row : rows) {
      const int second = transposed_dimension(row).value_or(1);
      std::swap(row.sizes[1], row.sizes[second]);
      std::swap(row.strides[1], row.strides[second]);
    }
  }

  const int shortest = walk.vector;
  if (!walk.tiled && !program.graph.contains(Op::Sum) && operands > 0) {
    walk.vector = std::max(shortest, kVectorBytes / std::ranges::max(program.operands));
  }
  walk.access = common_access(rows, operands, walk);
  if (std::ranges::count(walk.access, Access::Gather) > 0) {
    walk.vector = shortest;
    walk.access = common_access(rows, operands, walk);
  }
  if (std::ranges::count(walk.access, Access::Dense) == operands) return walk;
  for (const Layout& row : rows) {
    walk.rank = std::max({walk.rank, row.rank(), 1});
    walk.wide |= needs_64_bits(row, operands);
  }
  return walk;
}

}  // namespace lanewise
