// Finds where each operand of a stage has its elements, for one item.
#include "core/shape.h"
#include "plan/dispatch.h"
#include "plan/units.h"

namespace lanewise {
namespace {

using Source = Field::Source;

Dimensions row_major(const Dimensions& shape) { return strides_like(shape, {}); }

/// Zero along the axes of size 1, so that it broadcasts.
Dimensions broadcasting(Dimensions strides, const Dimensions& shape) {
  for (int d = 0; d < shape.rank(); ++d) strides[d] = shape[d] == 1 ? 0 : strides[d];
  return strides;
}

/// See Part: the axes that are kept lie inside those that are summed.
Dimensions buffer_strides(const Buffer& buffer, const Dimensions& shape) {
  const int rank = shape.rank();
  const bool has_values = buffer.holds == Buffer::Holds::Values;
  const Dimensions grid = grid_of(shape, (has_values ? buffer.to : buffer.from).extents);
  Dimensions strides(rank, 0);
  int64_t next = 1;
  for (const bool summed : {false, true}) {
    for (int axis = 0; axis < rank; ++axis) {
      if (summed != (buffer.to.is_scalar() || buffer.to.extents.along(axis) == Extents::kWhole))
        continue;
      strides[rank - 1 - axis] = std::exchange(next, next * grid.axis(axis));
    }
  }
  return broadcasting(strides, grid);
}

/// Strides that count the elements as a flat stage meets them, and the count at element zero.
Dimensions memory_index(const Dimensions& shape, const View& leader, int64_t& start) {
  Dimensions strides = strides_like(shape, {&leader, 1});
  for (int d = 0; d < shape.rank(); ++d) {
    if (stride_along(leader, shape.rank(), d) >= 0) continue;
    start += (shape[d] - 1) * strides[d];
    strides[d] = -strides[d];
  }
  return strides;
}

/// Makes `strides` those of a window's elements, and gives the offset of its first.
int64_t enter(const Window& window, Dimensions& strides) {
  int64_t& last = strides[strides.rank() - 1];
  return window.start * std::exchange(last, last * window.step);
}

Layout lay_out_flat(const Arguments& arguments, std::span<const Field> operands, const Item& item,
                    const Dimensions& shape, const View& leader) {
  thread_local std::vector<View> views;
  views.clear();
  for (const Field& field : operands) views.push_back(item.view(arguments, field.index));
  const auto is_whole = [](const Field& field) { return field.window.is_all(); };
  if (std::ranges::all_of(operands, is_whole)) return lay_out(shape, views, leader);

  Recycled<Dimensions> strides(views.size(), Dimensions(shape.rank(), 0));
  Recycled<int64_t> starts;
  for (size_t k = 0; k < views.size(); ++k) {
    for (int d = 0; d < shape.rank(); ++d) strides[k][d] = stride_along(views[k], shape.rank(), d);
    starts.push_back(enter(operands[k].window, strides[k]));
    views[k].shape = shape.span().data();
    views[k].strides = strides[k].span().data();
    views[k].rank = static_cast<int16_t>(shape.rank());
  }
  Layout layout = lay_out(shape, views, leader);
  layout.starts.resize(starts.size());
  for (size_t k = 0; k < starts.size(); ++k) layout.starts[k] += starts[k];
  return layout;
}

class GroupedOperands {
 public:
  /// `shape` is the item's, with the stage's width.
  GroupedOperands(const Arguments& arguments, const Schedule& schedule, const Item& item,
                  const Dimensions& shape)
      : arguments_(arguments),
        schedule_(schedule),
        item_(item),
        shape_(shape),
        rank_(shape.rank()) {}

  /// Along the item's axes.
  Dimensions strides(const Field& field, int64_t& start) const {
    Dimensions strides = of_whole_rows(field, start);
    if (!field.window.is_all()) start += enter(field.window, strides);
    return strides;
  }

  /// Along the axes of a fold: the columns' `grid`, and then their terms.
  Dimensions strides_in_fold(const Field& field, const Dimensions& grid, int64_t& start) const {
    const bool is_buffer = field.source == Source::Buffer;
    const bool has_terms =
        is_buffer && schedule_.buffers[field.index].holds != Buffer::Holds::Values;
    Dimensions all = has_terms ? row_major(grid) : strides(field, start);
    all.push_back(has_terms ? count_of(grid.span()).value_or(0) : 0);
    return all;
  }

 private:
  Dimensions of_whole_rows(const Field& field, int64_t& start) const {
    const Dimensions shape = with_width(shape_, field.window.whole);
    Dimensions strides(rank_, 0);
    switch (field.source) {
      case Source::Slot: {
        const View view = item_.view(arguments_, field.index);
        for (int d = 0; d < rank_; ++d) strides[d] = stride_along(view, rank_, d);
        return strides;
      }
      case Source::Buffer: {
        const Buffer& buffer = schedule_.buffers[field.index];
        if (buffer.holds != Buffer::Holds::Bands) return buffer_strides(buffer, shape);
        // A task finds its row of these by itself.
        if (rank_ > 0) strides[rank_ - 1] = 1;
        return strides;
      }
      case Source::AxisIndex: strides[rank_ - 1 - field.index] = 1; return strides;
      case Source::LinearIndex: return row_major(shape);
      default: return memory_index(shape, item_.leader(arguments_, schedule_), start);
    }
  }

  const Arguments& arguments_;
  const Schedule& schedule_;
  const Item& item_;
  const Dimensions& shape_;
  int rank_;
};

}  // namespace

Visit::Visit(const Arguments& arguments, const Batch& batch, const Stage& stage, const Item& item,
             std::span<const Part> parts) {
  using Kind = Program::Kind;
  const Schedule& schedule = *batch.schedule;
  const Kind kind = stage.program.kind;
  const std::span operands(stage.fields.data(), stage.program.operands.size());
  if (kind == Kind::Fold) layout.count = parts[stage.folds].terms;
  const Dimensions walked = with_width(item.shape, stage.width);
  if (kind == Kind::Flat) {
    layout = lay_out_flat(arguments, operands, item, walked, item.leader(arguments, schedule));
    is_empty = layout.count == 0;
  }
  if (kind != Kind::Grouped) return;

  const GroupedOperands tensors(arguments, schedule, item, walked);
  const bool is_fold = stage.folds >= 0;
  Dimensions shape = is_fold ? grid_of(walked, schedule.buffers[stage.folds].to.extents) : walked;
  Recycled<Dimensions> strides;
  Recycled<int64_t> starts(operands.size());
  for (size_t k = 0; k < operands.size(); ++k) {
    strides.push_back(is_fold ? tensors.strides_in_fold(operands[k], shape, starts[k])
                              : tensors.strides(operands[k], starts[k]));
  }
  if (is_fold) shape.push_back(parts[stage.folds].terms);
  const View leader = is_fold ? View() : item.leader(arguments, schedule);
  int square_dimension = 0;
  layout = lay_out_rows(stage, shape, strides, memory_order(shape, is_fold ? nullptr : &leader),
                        square_dimension);
  layout.starts = std::move(starts);
  size_class = lanewise::size_class(stage, layout, square_dimension);
  // A row without elements still has a sum.
  is_empty =
      stage.unit.width == Extents::kWhole ? layout.height * layout.planes == 0 : layout.count == 0;
}

}  // namespace lanewise
