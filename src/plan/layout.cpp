#include "plan/layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "core/shape.h"

namespace lanewise {
namespace {

bool repeats(const View& view, const Dimensions& shape) {
  for (int d = 0; d < shape.rank(); ++d) {
    if (shape[d] > 1 && stride_along(view, shape.rank(), d) == 0) return true;
  }
  return false;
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

bool is_dense(const Layout& item, int operand) {
  int64_t expected = 1;
  for (int d = 0; d < item.rank(); ++d) {
    if (item.strides[d][operand] != expected) return false;
    expected *= item.sizes[d];
  }
  return true;
}

/// Whether vectors along dimension `along` are contiguous and start at multiples of their length.
bool has_vectors(const Layout& item, int operand, int along, int length) {
  if (item.strides[along][operand] != 1 || item.sizes[along] % length != 0) return false;
  for (int d = 0; d < item.rank(); ++d) {
    if (d != along && item.strides[d][operand] % length != 0) return false;
  }
  return true;
}

Access access_of(const Layout& item, int operand, const Walk& walk) {
  if (!walk.in_patches && is_dense(item, operand)) return Access::Dense;
  if (has_vectors(item, operand, 0, walk.vector)) return Access::Vector;
  const auto is_zero = [&](const auto& strides) { return strides[operand] == 0; };
  const bool whole_vectors = walk.in_patches || item.sizes[0] % walk.vector == 0;
  if (whole_vectors ? is_zero(item.strides[0]) : std::ranges::all_of(item.strides, is_zero)) {
    return Access::Splat;
  }
  return walk.in_patches && has_vectors(item, operand, 1, walk.vector) ? Access::Transposed
                                                                       : Access::Gather;
}

Recycled<Access> common_access(std::span<const Layout> items, int operands, const Walk& walk) {
  Recycled<Access> common;
  for (int operand = 0; operand < operands; ++operand) {
    common.push_back(items.empty() ? Access::Dense : access_of(items[0], operand, walk));
    for (const Layout& item : items) {
      if (access_of(item, operand, walk) != common.back()) common.back() = Access::Gather;
    }
  }
  return common;
}

/// A long dimension along which an operand is contiguous, although it is not along the first.
std::optional<int> transposed_dimension(const Layout& item) {
  constexpr int kShortestSide = 16;
  for (int d = 1; d < item.rank() && item.sizes[0] >= kShortestSide; ++d) {
    for (size_t k = 0; k < item.strides[d].size() && item.sizes[d] >= kShortestSide; ++k) {
      if (item.strides[d][k] == 1 && std::abs(item.strides[0][k]) > 1) return d;
    }
  }
  return {};
}

}  // namespace

// Those of size 1 keep their places.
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

Dimensions grid_of(const Dimensions& shape, Extents group) {
  Dimensions grid = shape;
  for (int d = 0; d < shape.rank(); ++d)
    grid[d] = group.count_along(shape.rank() - 1 - d, shape[d]);
  return grid;
}

void Layout::add_dimension(int64_t size, Recycled<int64_t> operand_strides, bool may_merge) {
  for (size_t k = 0; may_merge && k < operand_strides.size(); ++k) {
    may_merge = operand_strides[k] == strides.back()[k] * sizes.back();
  }
  if (may_merge) {
    sizes.back() *= size;
  } else {
    sizes.push_back(size);
    strides.push_back(std::move(operand_strides));
  }
}

bool Layout::needs_64_bits() const {
  constexpr int64_t kLimit = (int64_t{1} << 31) - (1 << 20);  // room for a chunk past the end
  for (size_t operand = 0; rank() > 0 && operand < strides[0].size(); ++operand) {
    int64_t reach = 0;
    for (int d = 0; d < rank(); ++d) reach += (sizes[d] - 1) * std::abs(strides[d][operand]);
    if (reach >= kLimit) return true;
  }
  return std::max(count, height * planes) >= kLimit;
}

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
  Layout item;
  item.count = count_of(shape.span()).value_or(0);
  const Order order = memory_order(shape, &leader);
  const auto dense = [&](const View& view) { return is_dense(view, shape, order); };
  if (item.count == 0 || (dense(leader) && std::ranges::all_of(operands, dense))) return item;

  item.starts.resize(operands.size());
  for (int i = 0; i < shape.rank(); ++i) {
    const int d = order[i];
    if (shape[d] == 1) continue;
    const bool backward = stride_along(leader, shape.rank(), d) < 0;
    Recycled<int64_t> strides;
    for (size_t k = 0; k < operands.size(); ++k) {
      const int64_t stride = stride_along(operands[k], shape.rank(), d);
      item.starts[k] += backward ? (shape[d] - 1) * stride : 0;
      strides.push_back(backward ? -stride : stride);
    }
    item.add_dimension(shape[d], std::move(strides), item.rank() > 0);
  }
  return item;
}

Walk choose_walk(const Program& program, std::span<Layout> items) {
  constexpr int kVectorBytes = 16;
  const int operands = static_cast<int>(program.operands.size());
  const bool order_matters = program.has_reductions() || program.graph.contains(Op::IndexLow);
  Walk walk;
  walk.in_patches =
      !items.empty() && !order_matters && std::ranges::all_of(items, [](const Layout& item) {
        return transposed_dimension(item).has_value();
      });
  if (walk.in_patches) {
    for (Layout& item : items) {
      const int second = transposed_dimension(item).value_or(1);
      std::swap(item.sizes[1], item.sizes[second]);
      std::swap(item.strides[1], item.strides[second]);
    }
  }

  const int shortest = walk.vector;
  if (!walk.in_patches && !program.graph.contains(Op::Sum) && operands > 0) {
    const int bytes = std::ranges::max(program.operands, {}, &OperandFormat::bits).bytes();
    walk.vector = std::max(shortest, kVectorBytes / bytes);
  }
  walk.access = common_access(items, operands, walk);
  if (std::ranges::count(walk.access, Access::Gather) > 0) {
    walk.vector = shortest;
    walk.access = common_access(items, operands, walk);
  }
  if (std::ranges::count(walk.access, Access::Dense) == operands) return walk;
  for (const Layout& item : items) {
    walk.rank = std::max({walk.rank, item.rank(), 1});
    walk.wide |= item.needs_64_bits();
  }
  return walk;
}

}  // namespace lanewise
