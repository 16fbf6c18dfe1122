// How a grouped stage walks its items: in logical order, by rows.
#pragma once

#include <span>
#include <tuple>

#include "plan/layout.h"
#include "schedule/schedule.h"

namespace lanewise {

/// Whether a unit or an operand's group spans several rows.
bool has_squares(const Stage& stage);

/// Makes the last axis the first dimension, and merges the leading axes where that changes no
/// result. `strides` are each operand's along the logical axes, and `order` is what a stage follows
/// that is free to take the rows in any.
Layout lay_out_rows(const Stage& stage, const Dimensions& shape,
                    std::span<const Dimensions> strides, const Order& order, int& square_dimension);

/// Items share a launch if this is the same for them: their units are of about one size.
int size_class(const Stage& stage, const Layout& item, int square_dimension);

/// How threads share the units of such items. No result depends on it.
Walk choose_units(const Stage& stage, std::span<const Layout> items, int size_class);

/// See Program::Cut.
struct Tasks {
  int64_t band;
  int64_t across;
  int64_t down;
  int64_t count;

  Tasks(const Units& units, const Layout& item);
};

}  // namespace lanewise
