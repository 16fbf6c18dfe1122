// Drives the planner with shapes, strides, offsets and aliasing. Plain loops over every element say
// whether a call must be refused, and what it must leave in memory.
#include <lanewise/lanewise.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>
#include <vector>

#include "choices.h"

namespace {

namespace lw = lanewise;

constexpr int64_t kArenaBytes = 1 << 16;
constexpr int64_t kMostElements = 6000;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

struct Operand {
  lw::Shape shape;
  lw::Shape strides;
  int64_t bytes;
  int64_t address;  // within the arena

  /// Each element's address, once broadcast to `whole`.
  std::vector<int64_t> addresses(const lw::Shape& whole) const {
    if (std::ranges::count(whole, 0) > 0) return {};
    std::vector<int64_t> all{address};
    for (size_t d = 0; d < whole.size(); ++d) {
      const size_t own = d + shape.size() - whole.size();
      const int64_t step = own < shape.size() && shape[own] > 1 ? strides[own] * bytes : 0;
      std::vector<int64_t> longer;
      for (const int64_t first : all) {
        for (int64_t i = 0; i < whole[d]; ++i) longer.push_back(first + i * step);
      }
      all = std::move(longer);
    }
    return all;
  }
};

lw::Shape choose_shape(Choices& choose) {
  lw::Shape shape(choose.below(5));
  int64_t count = 1;
  for (int64_t& size : shape) {
    size = choose.rarely() ? 0 : choose.among({1, 2, 3, 4, 5, 8, 17, 32, 70});
    if (count * size > kMostElements) size = 1;
    count *= std::max<int64_t>(size, 1);
  }
  return shape;
}

Operand choose_operand(Choices& choose, lw::Shape shape, int64_t bytes) {
  const lw::Shape order = choose.order(shape.size());
  lw::Shape strides(shape.size());
  int64_t span = choose.among({1, 1, 1, 2, 8});
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  for (const int64_t d : order) {
    strides[d] = choose.rarely() ? choose.below(41) - 20 : span * choose.among({1, 1, 1, -1});
    span = span * std::max<int64_t>(shape[d], 1) + choose.among({0, 0, 0, 1, 4});
    // A stride that is never taken may be anything.
    if ((shape[d] == 1 || is_empty) && choose.rarely()) {
      strides[d] = choose.among({kLargest, -kLargest - 1, kLargest / 3});
    }
  }
  const int64_t address = (1 + choose.below(7)) * (kArenaBytes / 8) + choose.below(16) * bytes;
  return {std::move(shape), std::move(strides), bytes, address};
}

struct Row {
  Operand a;
  Operand b;
  Operand out;
};

Row choose_row(Choices& choose) {
  const lw::Shape shape = choose_shape(choose);
  const int64_t bytes = choose.among({1, 2, 4, 8});
  lw::Shape narrower(shape.begin() + choose.below(static_cast<int>(shape.size()) + 1), shape.end());
  for (int64_t& size : narrower) size = choose.below(4) == 3 ? 1 : size;
  Row row{choose_operand(choose, shape, bytes), choose_operand(choose, narrower, bytes),
          choose_operand(choose, shape, bytes)};
  if (choose.below(4) == 3) row.out = row.a;
  return row;
}

/// The same layouts a few elements on, as a matrix's next column is.
Row shifted(Row row, Choices& choose) {
  for (Operand* each : {&row.a, &row.b, &row.out}) {
    each->address += choose.among({1, 1, 1, 2, 0, -1}) * each->bytes;
  }
  return row;
}

bool fits(const Operand& operand) {
  return std::ranges::all_of(operand.addresses(operand.shape), [&](int64_t address) {
    return address >= 0 && address + operand.bytes <= kArenaBytes;
  });
}

/// What the call leaves in memory, or nothing if it must be refused.
std::optional<std::vector<uint8_t>> expected(const std::vector<Row>& rows,
                                             const std::vector<uint8_t>& before) {
  std::vector<uint8_t> after = before;
  std::vector<bool> is_written(kArenaBytes);
  for (const auto& [a, b, out] : rows) {
    const std::vector<int64_t> to = out.addresses(out.shape);
    const std::array from{a.addresses(out.shape), b.addresses(out.shape)};
    for (size_t i = 0; i < to.size(); ++i) {
      std::array<uint64_t, 2> x{};
      for (const int k : {0, 1}) std::memcpy(&x[k], &before[from[k][i]], out.bytes);
      const uint64_t result = x[0] + 3 * x[1];
      std::memcpy(&after[to[i]], &result, out.bytes);
      for (int64_t byte = to[i]; byte < to[i] + out.bytes; ++byte) {
        if (is_written[byte]) return {};
        is_written[byte] = true;
      }
    }
  }
  for (const auto& [a, b, out] : rows) {
    for (const Operand* in : {&a, &b}) {
      const std::vector<int64_t> to = out.addresses(out.shape);
      if (!to.empty() && in->addresses(out.shape) == to) continue;
      for (const int64_t address : in->addresses(in->shape)) {
        const auto first = is_written.begin() + address;
        if (std::count(first, first + in->bytes, true) > 0) return {};
      }
    }
  }
  return after;
}

std::vector<lw::Tensor> tensors(const std::vector<Row>& rows, Operand Row::*which, uint8_t* arena) {
  constexpr std::array kTypes{lw::DType::UInt8, lw::DType::UInt16, lw::DType::UInt32,
                              lw::DType::UInt64};
  std::vector<lw::Tensor> list;
  for (const Row& row : rows) {
    const auto& [shape, strides, bytes, address] = row.*which;
    list.emplace_back(arena + address, kTypes[std::countr_zero<uint64_t>(bytes)], shape, strides);
  }
  return list;
}

const lw::Kernel& kernel() {
  static const lw::Kernel made =
      lw::kernel("f", {"a", "b"}, [](auto a, auto b) { return a + 3 * b; });
  return made;
}

void check_call(const std::vector<Row>& rows) {
  static const std::vector<uint8_t> before = [] {
    std::vector<uint8_t> noise(kArenaBytes);
    for (uint32_t state = 1; uint8_t & byte : noise) byte = (state = state * 747796405 + 1) >> 24;
    return noise;
  }();
  const auto wanted = expected(rows, before);
  std::vector<uint8_t> arena = before;
  try {
    kernel()({tensors(rows, &Row::a, arena.data()), tensors(rows, &Row::b, arena.data())},
             {.out = tensors(rows, &Row::out, arena.data())});
  } catch (const lw::ValueError& error) {
    require(!wanted, "a good call was refused:", error.what());
    return require(arena == before, "a refused call wrote:", error.what());
  }
  require(wanted.has_value(), "an overlap was not refused");
  require(arena == wanted, "the memory is wrong");
}

/// No memory is behind these, so each must be refused before it is touched.
void check_overflow(Choices& choose) {
  lw::Shape shape{choose.among({2, 3, kLargest}), choose.among({2, 1 << 30, kLargest / 2})};
  lw::Shape strides{choose.among({0, 1, -1, kLargest}), choose.among({0, 1, -kLargest - 1})};
  (choose.below(2) == 0 ? shape : strides)[choose.below(2)] =
      choose.among({kLargest, -kLargest, -kLargest - 1, int64_t{1} << 57});
  uint8_t byte = 0;
  const lw::View view{&byte, shape.data(), strides.data(), 2, lw::DType::UInt8, true, {}};
  const lw::Tensors x(
      &view, [](const void* one, size_t) { return *static_cast<const lw::View*>(one); }, 1, false);
  try {
    kernel()({x, x});
  } catch (const lw::ValueError&) {
    return;
  }
  require(false, "an overflowing size was not refused");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Choices choose({data, size});
  if (choose.below(8) == 7) {
    check_groups(choose);
    return 0;
  }
  if (choose.rarely()) check_overflow(choose);
  // The second call meets the first one's plan.
  std::vector<Row> rows{choose_row(choose)};
  for (int call = 0; call < 2; ++call) {
    for (int more = choose.below(3); more > 0; --more) {
      rows.push_back(choose.below(2) == 0 ? choose_row(choose) : shifted(rows.back(), choose));
    }
    std::erase_if(rows,
                  [](const Row& row) { return !fits(row.a) || !fits(row.b) || !fits(row.out); });
    if (rows.empty()) break;
    check_call(rows);
    rows[0] = shifted(rows[0], choose);
  }
  return 0;
}
