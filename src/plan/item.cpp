#include "plan/item.h"

#include <algorithm>

#include "core/nibbles.h"
#include "core/shape.h"
#include "plan/by_size.h"

namespace lanewise {
namespace {

using Form = ArgumentType::Form;

/// Bit d is set if axis d, counted from the last, has size 1 or is not there.
uint32_t unit_axes(std::span<const int64_t> shape) {
  uint32_t axes = ~0U;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[shape.size() - 1 - axis] != 1) axes &= ~(1U << axis);
  }
  return axes;
}

/// The axes over which a tensor's gradient is summed. Those that make no difference to this item
/// are set too, so that items of any rank have one signature.
uint32_t axes_to_sum(const View& view, const Dimensions& shape, bool is_shared) {
  const uint32_t own = unit_axes(shape_of(view));
  const uint32_t repeated = own & ~unit_axes(shape.span());
  if (is_shared || (own == ~0U && repeated != 0)) return own;
  return repeated > 1 ? (own & ~1U) | (repeated & 1) : repeated;
}

int64_t width_of(const View& view) { return view.rank > 0 ? view.shape[view.rank - 1] : 1; }

View leading_axes_of(View view) {
  if (view.rank > 0) --view.rank;
  return view;
}

bool has_fit(const View& view, Fit fit, const View& first) {
  if (fit == Fit::Any) return true;
  const int64_t width = fit == Fit::PerRow ? 1 : width_of(fit == Fit::Table ? view : first);
  const Dimensions wanted = with_width(Dimensions(shape_of(first)), width);
  if (fit == Fit::Same || fit == Fit::PerRow)
    return std::ranges::equal(shape_of(view), wanted.span());
  Dimensions both = wanted;
  return view.rank > 0 && width_of(view) == width && width <= width_of(first) &&
         broadcast(both, view) && std::ranges::equal(both.span(), wanted.span());
}

/// The wider of two inputs, where one element counts for less than none.
int64_t wider(int64_t a, int64_t b) {
  return a == 1 || b == 1 ? common_width(a, b) : std::max(a, b);
}

/// Nibbles are packed along the last axis, whatever the order of the models.
Dimensions new_strides(const Dimensions& shape, DType dtype, std::span<const View> models) {
  if (!is_nibble(dtype)) return strides_like(shape, models);
  return strides_like(with_width(shape, padded_width(shape.axis(0), dtype)), {});
}

View view_of(const Dimensions& shape, const Dimensions& strides, DType dtype, Device device) {
  return {nullptr,
          shape.span().data(),
          strides.span().data(),
          static_cast<int16_t>(shape.rank()),
          dtype,
          true,
          device};
}

}  // namespace

void Item::read(const Arguments& arguments, size_t at, const Recording& recording) {
  position = at;
  shape = {};
  inputs_.clear();
  slots_.clear();
  if (!arguments.fits().empty() && arguments.items() > 0) check_fits(arguments);
  const bool has_parts = !recording.partitions.empty();
  const Definition& kernel = arguments.kernel();
  // Of several shapes, none has more right than another to say what a row or an axis is.
  is_by_size_ = kernel.by_size && recording.rank_needed == 0;
  const auto widen = [&](Dimensions& both, const View& view) {
    return broadcast(both, has_parts ? leading_axes_of(view) : view);
  };
  int64_t widest = kAnyWidth;
  for (int slot = 0; slot < arguments.inputs(); ++slot) {
    if (arguments[slot].size() == 0 || recording.blocks.contains(slot)) continue;
    const View view = arguments.entry(slot, position).view;
    if (!view.present()) continue;
    if (width_of(view) != 1 && std::ranges::count(recording.by_row, slot) > 0) {
      arguments.fail<ValueError>(arguments.label(slot, position), " has shape ", shape_of(view),
                                 ", but scales by row need a last axis of size 1");
    }
    const auto fits = [&](const View& earlier) {
      Dimensions both;
      return kernel.broadcasts && !kernel.by_size
                 ? widen(both, earlier) && widen(both, view)
                 : std::ranges::equal(shape_of(earlier), shape_of(view));
    };
    const bool needs_size_only = is_by_size_ && !inputs_.empty();
    if (!needs_size_only && (!widen(shape, view) || (!inputs_.empty() && !fits(inputs_[0])))) {
      const size_t k = std::ranges::find_if_not(inputs_, fits) - inputs_.begin();
      arguments.fail<ValueError>(
          arguments.label(slot, position), " has shape ", shape_of(view), ", but ",
          arguments.label(slots_[k], position), " has shape ", shape_of(inputs_[k]),
          kernel.by_size ? ", and a kernel with axes or blocks needs one shape" : "");
    }
    slots_.push_back(slot);
    inputs_.push_back(view);
    if (view.rank > 0) widest = wider(widest, width_of(view));
  }
  is_by_size_ &= !inputs_.empty();
  if (has_parts && widest != kAnyWidth) shape.push_back(widest);
  if (!count_of(shape.span())) {
    arguments.fail<ValueError>(arguments.label(slots_[0], position), " broadcasts to shape ",
                               shape.span(), ", which is out of range");
  }
  if (inputs_.empty() && !recording.blocks.empty() && arguments.items() > 0) {
    arguments.fail<ValueError>(arguments.label(recording.blocks.begin()->first, position),
                               " is read by blocks, but no other tensor says of what shape");
  }
}

View Item::view(const Arguments& arguments, int slot) const {
  View own = arguments.entry(slot, position).view;
  if (is_by_size_ && own.present() && !std::ranges::equal(shape_of(own), shape.span())) {
    own.shape = inputs_[0].shape;
    own.strides = inputs_[0].strides;
    own.rank = inputs_[0].rank;
  }
  return own;
}

/// Visits the inputs, and the places of `out` that take a value for each element.
template <class Visitor>
void Item::for_each_matched(const Arguments& arguments, const Schedule& schedule,
                            Visitor visit) const {
  for (size_t k = 0; k < slots_.size(); ++k) visit(slots_[k], inputs_[k]);
  for (int slot = arguments.first_result(); const Result& result : schedule.results) {
    if (!arguments.is_new(slot) && !result.domain.is_scalar()) {
      if (const View out = arguments.entry(slot, position).view; out.present()) visit(slot, out);
    }
    ++slot;
  }
}

int Item::reshaped_slot(const Arguments& arguments, const Schedule& schedule) const {
  if (!is_by_size_) return -1;
  int found = -1;
  for_each_matched(arguments, schedule, [&](int slot, const View& own) {
    if (found < 0 && !std::ranges::equal(shape_of(own), shape.span())) found = slot;
  });
  return found;
}

void Item::check_sizes(const Arguments& arguments, const Schedule& schedule) const {
  if (reshaped_slot(arguments, schedule) < 0) return;
  const auto label = [&](int slot) { return arguments.label(slot, position); };
  const int64_t size = *count_of(shape.span());
  for_each_matched(arguments, schedule, [&](int slot, const View& own) {
    if (count_of(shape_of(own)) == size) return;
    arguments.fail<ValueError>(label(slot), " has ", *count_of(shape_of(own)), " elements, but ",
                               label(slots_[0]), " has ", size);
  });
  constexpr std::string_view kNeed = ", so the tensors at its place must have one shape";
  for_each_matched(arguments, schedule, [&](int slot, const View& own) {
    if (is_nibble(own.dtype)) arguments.fail<ValueError>(label(slot), " is packed", kNeed);
    if (fills_its_memory(own)) return;
    arguments.fail<ValueError>(label(slot), " has gaps, repeats or runs backward (shape ",
                               shape_of(own), ", strides ", strides_of(own), ")", kNeed);
  });
  for_each_matched(arguments, schedule, [&](int slot, const View& own) {
    for_each_matched(arguments, schedule, [&](int earlier, const View& other) {
      if (earlier >= slot || !differ_in_order(own, other)) return;
      arguments.fail<ValueError>(label(slot), " has strides ", strides_of(own), ", but ",
                                 label(earlier), " has strides ", strides_of(other), kNeed);
    });
  });
}

void Item::check_fits(const Arguments& arguments) const {
  const auto view_in = [&](int slot) { return arguments.entry(slot, position).view; };
  const std::span<const Fit> fits = arguments.fits();
  if (view_in(0).rank == 0) {
    arguments.fail<ValueError>(arguments.label(0, position),
                               " has no dimensions, but needs a last axis");
  }
  for (int slot = 1; view_in(0).rank > 0 && std::cmp_less(slot, fits.size()); ++slot) {
    const View view = view_in(slot);
    if (!view.present()) continue;
    // A row without elements would not read its one value, and so could not show a bad one.
    if (fits[slot] == Fit::PerRow && width_of(view_in(0)) == 0 && count_of(shape_of(view)) != 0) {
      arguments.fail<ValueError>(arguments.label(0, position), " has shape ", shape_of(view_in(0)),
                                 ", but its rows must have elements");
    }
    const bool is_unlike_table = fits[slot] == Fit::Table && fits[slot - 1] == Fit::Table &&
                                 width_of(view) != width_of(view_in(slot - 1));
    if (!is_unlike_table && has_fit(view, fits[slot], view_in(0))) {
      if (fits[slot] != Fit::Table || width_of(view) % 2 == 0) continue;
      arguments.fail<ValueError>(arguments.label(slot, position), " is ", width_of(view),
                                 " wide, but its elements must form pairs");
    }
    const int other = is_unlike_table ? slot - 1 : 0;
    // The caller gave such a tensor without its last axis.
    const bool is_per_row = fits[slot] == Fit::PerRow;
    arguments.fail<ValueError>(arguments.label(slot, position), " has shape ",
                               shape_of(is_per_row ? leading_axes_of(view) : view), ", but ",
                               arguments.label(other, position), " has shape ",
                               shape_of(view_in(other)),
                               is_per_row ? ", and needs one for each row" : "");
  }
}

void Item::add_shapes(const Arguments& arguments, const Recording& recording, bool is_derived,
                      Signature& into) const {
  const int rank_needed = recording.rank_needed;
  // Empty lists have no shapes, and so no axis to miss.
  into.rank = arguments.items() == 0 ? rank_needed : std::min(shape.rank(), rank_needed);
  const bool has_parts = !recording.partitions.empty();
  if (has_parts) into.width = arguments.items() == 0 ? 0 : shape.axis(0);
  for (int slot = 0; std::cmp_less(slot, arguments.kernel().tensors.size()); ++slot) {
    ArgumentType& type = into.types[slot];
    if (type.form < Form::ZeroDim) continue;
    if (has_parts) type.width = 0;
    if (arguments[slot].size() == 0) continue;
    const View view = arguments.entry(slot, position).view;
    if (has_parts && arguments.items() > 0) type.width = width_of(view);
    type.repeats = axes_to_sum(view, shape, into.is_list && !type.per_item);
    // What repeats down a tensor that is one element wide is the same throughout a square.
    if (recording.has_squares && (type.repeats & 2) != 0)
      type.repeats |= unit_axes(shape_of(view)) & 1;
    if (!is_derived) type.repeats &= recording.has_squares ? 3 : 1;
    type.lacks_axes = is_derived && view.rank < shape.rank();
  }
}

void Item::fit_by_blocks(const Arguments& arguments, int slot, const Use& use) const {
  const View view = arguments.entry(slot, position).view;
  const Extents block = use.block;
  const Dimensions grid = grid_of(with_width(shape, use.width), block);
  const Dimensions own(shape_of(view));
  bool fits = own.rank() <= grid.rank();
  for (int axis = 0; axis < grid.rank(); ++axis) {
    const bool is_cut = block != Extents() && (axis == 0 || block.along(axis) != 0);
    fits &= own.axis(axis) == grid.axis(axis) || (own.axis(axis) == 1 && !is_cut);
  }
  if (fits) return;
  arguments.fail<ValueError>(arguments.label(slot, position), " has shape ", shape_of(view),
                             ", but needs ", grid.span(), ": one element for each ",
                             block == Extents() ? "element" : "group", " of shape ", shape.span());
}

void Item::fit_written(const Arguments& arguments, int slot, Extents block, int64_t width) const {
  if (arguments.items() > 1 && arguments[slot].spread() != Slot::Spread::Items) {
    arguments.fail<ValueError>(arguments.label(slot, position),
                               " is one tensor, but needs to be a list of ", arguments.items(),
                               ", since it is written");
  }
  expect_shape(arguments, slot, grid_of(with_width(shape, width), block).span());
}

void Item::expect_shape(const Arguments& arguments, int slot,
                        std::span<const int64_t> wanted) const {
  const View view = this->view(arguments, slot);
  if (!view.present())
    arguments.fail<TypeError>(arguments.label(slot, position), " is missing, but must be a tensor");
  if (!std::ranges::equal(shape_of(view), wanted)) {
    const bool is_per_row = !arguments.fits().empty() && arguments.fits()[0] == Fit::PerRow;
    arguments.fail<ValueError>(arguments.label(slot, position), " has shape ",
                               shape_of(is_per_row ? leading_axes_of(view) : view),
                               ", but the result has shape ",
                               wanted.first(wanted.size() - (is_per_row ? 1 : 0)));
  }
}

void Item::describe_result(Arguments& arguments, int slot, const Result& result) const {
  Slot& fresh = arguments.fresh(slot);
  if (!result.is_present || result.same_as >= 0) return fresh.describe({});
  if (result.like >= 0) {
    const View like = arguments.entry(result.like, position).view;
    const Dimensions own(shape_of(like));
    return fresh.describe(
        view_of(own, new_strides(own, result.dtype, {&like, 1}), result.dtype, arguments.device()));
  }
  const Dimensions grid = grid_of(with_width(shape, result.width), result.domain.extents);
  const std::span models = result.domain == Scope::element() ? inputs_ : std::span<const View>();
  fresh.describe(
      view_of(grid, new_strides(grid, result.dtype, models), result.dtype, arguments.device()));
}

void Item::fit(Arguments& arguments, const Schedule& schedule, bool is_first) const {
  if (arguments.items() > 0) check_sizes(arguments, schedule);
  // Such an input took no part in broadcasting, even if its blocks have one element.
  const auto is_per_block = [&](int slot) {
    return !std::ranges::binary_search(slots_, slot) && arguments[slot].size() != 0 &&
           arguments.entry(slot, position).view.present();
  };
  for (int slot = 0; std::cmp_less(slot, arguments.kernel().tensors.size()); ++slot) {
    const Use& use = schedule.uses[slot];
    if (arguments.items() == 0) break;
    if (use.is_written) {
      fit_written(arguments, slot, use.block, use.width);
    } else if (slot < arguments.inputs() ? is_per_block(slot) : use.is_read) {
      const bool is_scalar = slot >= arguments.inputs() &&
                             count_of(shape_of(arguments.entry(slot, position).view)) == 1;
      if (!is_scalar) fit_by_blocks(arguments, slot, use);
    }
  }
  for (int slot = arguments.first_result(); const Result& result : schedule.results) {
    const bool is_single = result.like >= 0 && arguments[result.like].spread() == Slot::Spread::One;
    const bool has_own = result.like >= 0 || !result.domain.is_scalar();
    if (has_own && (is_single ? is_first : arguments.items() > 0)) {
      if (arguments.is_new(slot)) {
        describe_result(arguments, slot, result);
      } else if (result.like < 0) {
        fit_written(arguments, slot, result.domain.extents, result.width);
      } else if (result.is_present && result.same_as < 0) {
        expect_shape(arguments, slot, shape_of(arguments.entry(result.like, position).view));
      }
    }
    ++slot;
  }
}

View Item::leader(const Arguments& arguments, const Schedule& schedule) const {
  // A gradient that draws the forward pass's noise is given that pass's leader.
  if (std::cmp_less(arguments.inputs(), arguments.kernel().tensors.size())) {
    const View layout = arguments.entry(arguments.inputs(), position).view;
    if (layout.present()) return layout;
  }
  if (schedule.leader >= 0) return view(arguments, schedule.leader);
  return inputs_.empty() ? View{nullptr, nullptr, nullptr, 0, DType::Float32, true, {}}
                         : inputs_[0];
}

}  // namespace lanewise
