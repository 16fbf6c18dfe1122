// Drives rows, blocks, columns, parts and packed elements over lists of any shapes and layouts. The
// values are so small that every sum is exact, and so one answer is right in any order.
#include <lanewise/lanewise.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "array.h"
#include "choices.h"

namespace {

namespace lw = lanewise;
using lw::DType;
using oracle::Array;
using oracle::kWhole;
using oracle::Sizes;
using Memory = std::vector<uint8_t>;

constexpr DType kPacked = DType::Float4E2M1FN;
constexpr std::array<double, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};

// Memory.

int64_t bits_of(DType dtype) { return dtype == kPacked ? 4 : 8 * lw::size_of(dtype); }

/// To the nearest, and ties to the even code.
uint8_t nibble_of(double value) {
  uint8_t code = 0;
  for (uint8_t next = 1; next < 8; ++next) {
    const double middle = (kMagnitudes[next - 1] + kMagnitudes[next]) / 2;
    if (std::abs(value) > middle || (std::abs(value) == middle && next % 2 == 0)) code = next;
  }
  return code | (std::signbit(value) ? 8 : 0);
}

struct Operand {
  Sizes shape;
  Sizes strides;
  DType dtype;
  int64_t address;

  void store(Memory& memory, const Sizes& index, double value) const {
    int64_t bit = 8 * address;
    for (size_t d = 0; d < index.size(); ++d) bit += index[d] * strides[d] * bits_of(dtype);
    uint8_t* const place = &memory[bit / 8];
    const auto put = [&](auto stored) { std::memcpy(place, &stored, sizeof stored); };
    switch (dtype) {
      case DType::Int8: return put(static_cast<int8_t>(value));
      case DType::Int32: return put(static_cast<int32_t>(value));
      case DType::Int64: return put(static_cast<int64_t>(value));
      case DType::Float32: return put(static_cast<float>(value));
      case DType::Float64: return put(value);
      case DType::BFloat16: return put(std::bit_cast<std::array<uint16_t, 2>>(float(value))[1]);
      // An even element clears the other half, which is the odd one's, or else the row's padding.
      default: *place = bit % 8 == 0 ? nibble_of(value) : *place | nibble_of(value) << 4;
    }
  }
};

/// Gives each operand memory of its own, with noise in its gaps and around it.
class Arena {
 public:
  explicit Arena(Choices& choose) : choose_(choose), random_(choose.below(256)) {}

  Operand place(const Sizes& shape, DType dtype) {
    const bool is_packed = dtype == kPacked;
    const bool is_plain = choose_.below(2) == 0;
    Sizes order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (!is_plain) order = choose_.order(shape.size());
    if (is_packed) std::iter_swap(order.begin(), std::ranges::max_element(order));

    Sizes strides(shape.size());
    int64_t span = is_plain || is_packed ? 1 : choose_.among({1, 1, 2});
    int64_t first = 0;
    for (const int64_t d : order) {
      const bool is_backward = !is_plain && !(is_packed && d == order[0]) && choose_.below(4) == 3;
      const int64_t size = std::max<int64_t>(shape[d], 1);
      strides[d] = is_backward ? -span : span;
      first += is_backward ? (size - 1) * span : 0;
      span = span * size + (is_plain ? 0 : choose_.among({0, 0, 1, 8}));
      span += is_packed ? span % 2 : 0;
    }
    const int64_t bits = bits_of(dtype);
    const int64_t start = std::ssize(memory) + choose_.among({0, 0, 1, 3}) * ((bits + 7) / 8);
    const size_t end = (start + span * bits / 8 + 128) / 64 * 64;
    while (memory.size() < end) memory.push_back(static_cast<uint8_t>(random_()));
    return {shape, strides, dtype, start + first * bits / 8};
  }

  /// Fills an input that has an element for each group of `whole`, or broadcasts to those.
  Array fill(const Operand& input, Array whole) {
    Array own(input.shape);
    oracle::for_each_index(input.shape, [&](const Sizes& index) {
      const double magnitude = kMagnitudes[random_() % 8];
      const double size = lw::is_float(input.dtype) ? magnitude : 2 * magnitude;
      own.at(index) = size != 0 && random_() % 2 == 0 ? -size : size;
      input.store(memory, index, own.at(index));
    });
    Sizes from(input.shape.size());
    whole.for_each_group([&](const Sizes& cell, const Sizes& first) {
      for (size_t d = 0; d < from.size(); ++d)
        from[d] = input.shape[d] == 1 ? 0 : cell[d + cell.size() - from.size()];
      whole.at(first) = own.at(from);
    });
    return whole;
  }

  Memory memory = Memory(64);

 private:
  Choices& choose_;
  std::minstd_rand random_;
};

// Formulas.

/// Either whole axes, counted from the last as -1, or a block.
struct Group {
  std::vector<int> axes{};
  int64_t height = 1;
  int64_t width = 1;

  lw::Group in_kernel() const {
    if (!axes.empty()) return lw::Group::axes(axes);
    return height > 1 ? lw::Group::block(height, width) : lw::Group::block(width);
  }
  Sizes sides(size_t rank) const {
    Sizes all(rank, 1);
    all.back() = width;
    if (height > 1) all[rank - 2] = height;
    for (const int axis : axes) all[rank + axis] = kWhole;
    return all;
  }
  int rank_needed() const { return axes.empty() ? (height > 1 ? 2 : 1) : -std::ranges::min(axes); }
};

enum class Fold : uint8_t { Sum, Largest, Smallest };

lw::Value reduce(lw::Value x, Fold fold, const Group& group) {
  const lw::Group over = group.in_kernel();
  return fold == Fold::Sum ? sum(x, over) : fold == Fold::Largest ? amax(x, over) : amin(x, over);
}

Array reduce(const Array& x, Fold fold, const Group& group) {
  const Sizes sides = group.sides(x.shape().size());
  if (fold == Fold::Sum) return oracle::fold(x, sides, 0, std::plus());
  if (fold == Fold::Largest) return oracle::fold(x, sides, -HUGE_VAL, std::ranges::max);
  return oracle::fold(x, sides, HUGE_VAL, std::ranges::min);
}

std::vector<lw::Value> cut(lw::Value x, int64_t width) { return split(x, {width, -1}); }
std::vector<Array> cut(const Array& x, int64_t width) {
  return {slice(x, 0, 1, width), slice(x, width, 1, x.shape().back() - width)};
}

struct Formula {
  enum Kind : uint8_t {
    kElements,
    kColumns,
    kRowsAndColumns,
    kGroups,
    kElementsUseGroups,
    kGroupsOfGroups,
    kPerBlock,
    // Those with parts.
    kGate,
    kShuffle,
    kUnequalParts,
    kKinds
  };

  explicit Formula(Choices& choose)
      : kind(static_cast<Kind>(choose.below(kKinds))),
        fold(static_cast<Fold>(choose.below(3))),
        parts(has_parts() && kind != kUnequalParts ? choose.among({1, 2, 2, 3, 4}) : 1),
        first_width(kind == kUnequalParts ? choose.among({2, 3, 8, 33, 64}) : 0),
        splits_by_turns(parts > 1 && choose.below(2) == 1),
        joins_by_turns(kind == kShuffle && choose.below(2) == 1) {
    if (kind == kColumns || kind == kRowsAndColumns) {
      group.axes =
          choose.among<std::vector<int>>({{-2}, {-3}, {-2, -3}, {-2, -4}, {-1, -2}, {-1, -3}});
    } else if (kind == kGroupsOfGroups || kind == kPerBlock ||
               ((kind == kGroups || kind == kElementsUseGroups) && choose.below(3) > 0)) {
      group = {{}, choose.among({1, 1, 1, 2, 16, 128}), choose.among({1, 2, 4, 16, 32, 128, 2048})};
    }
    larger = group;
    larger.width *= choose.among({2, 8});
    if (group.height > 1) larger.height *= choose.among({1, 2});
    if (group.height == 1 && choose.below(2) == 0) larger = row();
  }

  static Group row() { return {{-1}}; }
  bool has_parts() const { return kind >= kGate; }

  /// Once on a kernel's values, and once on the oracle's arrays.
  template <class T>
  std::vector<T> operator()(const T& x, const T& y) const {
    switch (kind) {
      case kColumns:
      case kGroups: return {reduce(x + y, fold, group)};
      case kRowsAndColumns: return {reduce(x, fold, row()), reduce(x + y, fold, group)};
      case kElementsUseGroups: {
        const T reduced = reduce(x + y, fold, group);
        return {x - reduced, reduced};
      }
      case kGroupsOfGroups: {
        const T reduced = reduce(reduce(x + y, fold, group), Fold::Sum, larger);
        return {x - reduced, reduced};
      }
      case kGate: {
        const std::vector<T> each = split(x, parts, splits_by_turns);
        return {each.front() + y - reduce(each.back(), fold, row())};
      }
      case kShuffle: {
        std::vector<T> each = split(x, parts, splits_by_turns);
        each.front() = each.front() + y;
        std::ranges::reverse(each);
        return {concat(each, joins_by_turns)};
      }
      case kUnequalParts: {
        const std::vector<T> each = cut(x, first_width);
        return {concat(std::vector{each[1] + y, each[0], reduce(each[0], fold, row())}, false)};
      }
      default: return {x + y};
    }
  }

  lw::Kernel kernel() const {
    const auto body = [self = *this](std::span<const lw::Value> in) {
      const lw::Value y = self.kind == kPerBlock ? per_block(in[1], self.group.in_kernel()) : in[1];
      // A narrower float would round the results.
      const bool widens = lw::is_float(in[0].dtype()) && in[0].dtype() != DType::Float64;
      return self(widens ? cast(in[0], DType::Float32) : in[0], y);
    };
    return lw::Kernel({"f", {"x", "y"}, {}, body});
  }

  Kind kind;
  Fold fold;
  int64_t parts;
  int64_t first_width;
  bool splits_by_turns;
  bool joins_by_turns;
  Group group = row();
  Group larger;
};

// Calls.

/// One place of the lists.
struct Item {
  /// x, y, and then a place for each result.
  std::vector<Operand> operands;
  std::vector<Array> results;
};

/// The shape of y's elements, which is that of x, or of its part that meets y.
Sizes choose_shape(Choices& choose, const Formula& formula) {
  Sizes shape(std::max(formula.group.rank_needed(), 1 + choose.below(4)));
  int64_t room = choose.rarely() ? 40000 : 2000;
  for (const int64_t d : choose.order(shape.size())) {
    shape[d] = choose.rarely() ? choose.among({1030, 4100, 16384, 20001})
                               : choose.among({1, 2, 3, 4, 7, 8, 17, 32, 33, 64, 70, 130, 256});
    if (shape[d] > room) shape[d] = std::min<int64_t>(room, 3);
    room /= shape[d];
  }
  // The extremes of no elements are infinite.
  if (formula.fold == Fold::Sum && choose.rarely())
    shape[choose.below(static_cast<int>(shape.size()))] = 0;
  return shape;
}

Item choose_item(Choices& choose, const Formula& formula, Arena& arena) {
  const bool is_float = choose.below(4) > 0;
  const auto input_type = [&] {
    return is_float ? choose.among<DType>(
                          {DType::Float32, DType::BFloat16, DType::Float64, kPacked, kPacked})
                    : choose.among<DType>({DType::Int32, DType::Int64});
  };
  const Sizes shape = choose_shape(choose, formula);
  Sizes x_shape = shape;
  x_shape.back() = shape.back() * formula.parts + formula.first_width;
  const bool is_per_block = formula.kind == Formula::kPerBlock;
  const Array y_whole =
      is_per_block ? Array(shape, formula.group.sides(shape.size()), 0) : Array(shape);

  // y may repeat along any axis that blocks do not cut.
  const int cut_axes = is_per_block ? formula.group.rank_needed() : 0;
  Sizes y_shape = y_whole.grid();
  for (int d = 0; d + cut_axes < std::ssize(shape); ++d)
    y_shape[d] = choose.below(4) == 3 ? 1 : y_shape[d];
  y_shape.erase(y_shape.begin(),
                y_shape.begin() + choose.below(std::ssize(shape) - std::max(cut_axes, 1) + 1));

  const Operand x = arena.place(x_shape, input_type());
  const Operand y =
      arena.place(y_shape, !is_float && choose.below(2) == 0 ? DType::Int8 : input_type());
  const Array x_values = arena.fill(x, Array(x_shape));
  Item item{{x, y}, formula(x_values, arena.fill(y, y_whole))};
  for (const Array& result : item.results) {
    const DType dtype = is_float ? choose.among<DType>({DType::Float32, DType::Float64, kPacked})
                                 : choose.among<DType>({DType::Int32, DType::Int64});
    const bool can_overwrite = !formula.has_parts() && item.operands.size() == 2 &&
                               formula.kind >= Formula::kElementsUseGroups && x.dtype == dtype;
    item.operands.push_back(
        can_overwrite && choose.below(2) == 1 ? x : arena.place(result.grid(), dtype));
  }
  return item;
}

/// Whether docs/casts.md lists a reason to refuse an item's packed tensors.
bool may_be_refused(const Formula& formula, const Item& item) {
  const auto is_packed = [&](size_t k) { return item.operands[k].dtype == kPacked; };
  const int64_t width = (item.operands[0].shape.back() - formula.first_width) / formula.parts;
  if (formula.kind == Formula::kUnequalParts) {
    const bool is_odd = formula.first_width % 2 != 0;
    return (is_packed(0) && is_odd) || (is_packed(2) && (is_odd || width % 2 != 0));
  }
  if (formula.parts > 1) {
    return (is_packed(0) && (formula.splits_by_turns || width % 2 != 0)) ||
           (is_packed(2) && formula.kind == Formula::kShuffle &&
            (formula.joins_by_turns || width % 2 != 0));
  }
  for (size_t k = 0; k < item.results.size(); ++k) {
    if (!is_packed(2 + k)) continue;
    const Sizes& sides = item.results[k].sides();
    const bool is_column = std::count(sides.begin(), sides.end() - 1, kWhole) > 0;
    const bool has_blocks_in_a_row = sides.back() > 1 && item.results[k].grid().back() > 1;
    const bool has_narrow_blocks = formula.group.axes.empty() && formula.group.width == 1;
    if (is_column || has_blocks_in_a_row || has_narrow_blocks) return true;
  }
  return false;
}

void check_call(const Formula& formula, const lw::Kernel& kernel, const std::vector<Item>& items,
                const Memory& before) {
  Memory memory = before;
  Memory wanted = before;
  std::vector<std::vector<lw::Tensor>> lists(items[0].operands.size());
  for (const auto& [operands, results] : items) {
    for (size_t k = 0; const auto& [shape, strides, dtype, address] : operands)
      lists[k++].emplace_back(memory.data() + address, dtype, shape, strides);
    for (size_t k = 2; const Array& result : results) {
      const Operand& out = operands[k++];
      result.for_each_group([&](const Sizes& cell, const Sizes& first) {
        out.store(wanted, cell, result.at(first));
      });
    }
  }
  try {
    kernel(std::array<lw::Argument, 2>{lists[0], lists[1]},
           std::vector<lw::Tensors>(lists.begin() + 2, lists.end()));
  } catch (const std::invalid_argument& error) {
    const auto is_excused = [&](const Item& item) { return may_be_refused(formula, item); };
    require(std::ranges::any_of(items, is_excused), "a good call was refused:", error.what());
    return require(memory == before, "a refused call wrote:", error.what());
  }
  require(memory == wanted, "the memory is wrong after a call with groups");
}

}  // namespace

void check_groups(Choices& choose) {
  const Formula formula(choose);
  const lw::Kernel kernel = formula.kernel();
  Arena arena(choose);
  std::vector<Item> items{choose_item(choose, formula, arena)};
  const std::vector<Item> first = items;
  check_call(formula, kernel, first, arena.memory);
  for (int more = choose.below(3); more > 0; --more)
    items.push_back(choose_item(choose, formula, arena));
  if (items.size() == 1) return;
  check_call(formula, kernel, items, arena.memory);
  check_call(formula, kernel, first, arena.memory);  // which finds its plan again
}
