#include "plan/general.h"

#include "plan/units.h"

namespace lanewise {
namespace {

constexpr int kMostDimensions = 4;
constexpr int64_t kMostElements = 1 << 20;
/// Each row takes a workgroup, however narrow it is.
constexpr int64_t kMostRows = 1 << 14;

/// The item of which least can be assumed: too wide for the registers, odd, and strided throughout.
Layout worst_item(size_t operands) {
  Layout item{.count = kMostElements + 1, .height = 1, .planes = 1, .band = 1};
  for (int d = 0; d < kMostDimensions; ++d)
    item.add_dimension(d == 0 ? item.count : 1, Recycled<int64_t>(operands, 3), false);
  return item;
}

}  // namespace

std::optional<Walk> general_walk(const Stage& stage) {
  const Program& program = stage.program;
  Layout item = worst_item(program.operands.size());
  Walk walk;
  if (program.kind == Program::Kind::Grouped) {
    if (has_squares(stage) || (stage.unit != Extents() && stage.unit != Extents::row())) return {};
    walk = choose_units(stage, {&item, 1}, size_class(stage, item, 0));
  } else {
    if (program.kind != Program::Kind::Flat) item = {};  // only tensors have strides
    walk = choose_walk(program, {&item, 1});
  }
  walk.is_general = true;
  return walk;
}

bool suits_general_walk(const Stage& stage, std::span<const Layout> items, int64_t elements) {
  int64_t rows = 0;
  for (const Layout& item : items) {
    if (item.rank() > kMostDimensions || item.needs_64_bits()) return false;
    rows += item.height * item.planes;
  }
  // The rows of a fold are the call's columns.
  return elements <= kMostElements && (rows <= kMostRows || stage.folds >= 0);
}

}  // namespace lanewise
