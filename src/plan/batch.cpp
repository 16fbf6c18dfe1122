#include "plan/batch.h"

#include <algorithm>

#include "core/shape.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

/// A row's tensor arguments, and the shape to which they broadcast.
struct RowShape {
  Dimensions shape;
  std::array<View, kMaxParameters> inputs;
  std::array<int, kMaxParameters> slots;
  size_t count = 0;
};

void read_inputs(const Arguments& arguments, size_t position, RowShape& row) {
  const Definition& kernel = arguments.kernel();
  for (int slot = 0; std::cmp_less(slot, kernel.tensors.size()); ++slot) {
    const View view = arguments.entry(slot, position).view;
    if (!view.present()) continue;
    const auto fits = [&](const View& earlier) {
      Dimensions both;
      return kernel.broadcasts ? broadcast(both, earlier) && broadcast(both, view)
                               : std::ranges::equal(shape_of(earlier), shape_of(view));
    };
    if (!broadcast(row.shape, view) || (row.count > 0 && !fits(row.inputs[0]))) {
      const size_t k = std::ranges::find_if_not(row.inputs, fits) - row.inputs.begin();
      arguments.fail<ValueError>(arguments.label(slot, position), " has shape ", shape_of(view),
                                 ", but ", arguments.label(row.slots[k], position), " has shape ",
                                 shape_of(row.inputs[k]));
    }
    row.slots[row.count] = slot;
    row.inputs[row.count++] = view;
  }
  if (!count_of(row.shape.span())) {
    arguments.fail<ValueError>(arguments.label(row.slots[0], position), " broadcasts to shape ",
                               row.shape.span(), ", which is out of range");
  }
}

void prepare_output(Arguments& arguments, int slot, size_t position, const RowShape& row,
                    const Stages& stages) {
  if (arguments.is_new(slot)) {
    const Dimensions strides = strides_like(row.shape, std::span(row.inputs.data(), row.count));
    const DType dtype = stages.results[slot - arguments.first_result()].dtype;
    arguments.fresh(slot).describe({nullptr, row.shape.span().data(), strides.span().data(),
                                    static_cast<int16_t>(row.shape.rank()), dtype, true,
                                    arguments.device()});
    return;
  }
  if (arguments.rows() > 1 && arguments[slot].spread() != Slot::Spread::Rows) {
    arguments.fail<ValueError>(arguments.label(slot, position),
                               " is one tensor, but needs to be a ", "list of ", arguments.rows(),
                               ", since it is written");
  }
  const View view = arguments.entry(slot, position).view;
  if (!std::ranges::equal(shape_of(view), row.shape.span())) {
    arguments.fail<ValueError>(arguments.label(slot, position), " has shape ", shape_of(view),
                               ", but the result has shape ", row.shape.span());
  }
}

std::string number_text(DType type, uint64_t bits) {
  return with_machine_type(type, [&](auto zero) { return text(from_bits<decltype(zero)>(bits)); });
}

}  // namespace

void Batch::add_row(Arguments& arguments, size_t position) {
  if (rows.empty() || arguments.group_of(position) != arguments.group_of(rows.back().position)) {
    group_rows.push_back(position);
  }
  rows.push_back({position, group_rows.size() - 1, 0});
  RowShape row;
  read_inputs(arguments, position, row);
  if (!stages->elements) return;

  const std::span columns(stages->elements->columns.data(),
                          stages->elements->program.operands.size());
  std::vector<View> operands;
  operands.reserve(columns.size());
  int leading_slot = -1;
  for (const Column& column : columns) {
    if (stages->written[column.index]) {
      prepare_output(arguments, column.index, position, row, *stages);
      leading_slot = leading_slot < 0 ? column.index : std::min(leading_slot, column.index);
    }
    operands.push_back(arguments.entry(column.index, position).view);
  }
  const View leader =
      leading_slot >= 0 ? arguments.entry(leading_slot, position).view : row.inputs[0];
  Layout layout = lay_out(row.shape, operands, leader);
  rows.back().count = layout.count;
  if (layout.count > 0) layouts.push_back(std::move(layout));
}

void Batch::evaluate_numbers(const Arguments& arguments) {
  const Graph& graph = stages->numbers;
  const size_t words = stages->group_words;
  thread_local std::vector<uint64_t> workspace;
  workspace.resize(graph.size() + 1);
  uint64_t* const values = workspace.data() + 1;  // so that kNone can be read
  // A group's checks spill over into the next group's words, which are yet to be written.
  numbers.resize(group_rows.size() * words + 2 * stages->checks.size());

  for (size_t group = 0; group < group_rows.size(); ++group) {
    const size_t position = group_rows[group];
    uint64_t* const stored = numbers.data() + group * words;
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const auto [a, b, c] = node.in;
      const auto slot = static_cast<int>(node.imm);
      switch (node.op) {
        case Op::Constant: values[id] = node.imm; break;
        case Op::Store: stored[node.imm] = values[a]; break;
        case Op::Argument:
          values[id] = arguments[slot].word(arguments.index_of(slot, position));
          break;
        default: values[id] = evaluate(node, graph[a].type, values[a], values[b], values[c]);
      }
    }
    const uint64_t* verdict = stored + words;
    for (const Stages::Check& check : stages->checks) {
      if (verdict[0] == 0) {
        arguments.fail<ValueError>(
            check.parameter < 0 ? "a number" : arguments.label(check.parameter, position), " is ",
            number_text(check.type, verdict[1]), ", but ", check.need);
      }
      verdict += 2;
    }
  }
}

}  // namespace lanewise
