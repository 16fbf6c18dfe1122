// Value's reductions. A body runs before any shape is known, so it only leaves requests.
#include "trace/reductions.h"

#include <algorithm>
#include <bit>

#include "core/enums.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "lanewise/tensor.h"

namespace lanewise {
namespace {

using Kind = Request::Kind;
using Span = decltype(Request::over);
using Strength = Value::Strength;

constexpr int64_t kLargestSide = 1 << Extents::kLargestBlock;

int64_t checked_side(int64_t side) {
  if (side < 1 || side > kLargestSide || !std::has_single_bit(static_cast<uint64_t>(side))) {
    throw ValueError(
        text("block has a side of ", side, ", but each must be a power of two, up to 2^30"));
  }
  return side;
}

Extents extents_of(const Group& block) {
  const auto log2 = [](int64_t side) {
    return static_cast<uint8_t>(side == 0 ? 0 : std::countr_zero(static_cast<uint64_t>(side)));
  };
  return {log2(block.width()), log2(block.height())};
}

void note_axis(int64_t axis) {
  int& needed = Trace::current().rank_needed;
  needed = std::max<int64_t>(needed, axis < 0 && axis > -kMaxRank ? -axis : kMaxRank);
}

void note_axes(const Group& group) {
  for (const int axis : group.whole_axes()) note_axis(axis);
  note_axis(group.height() != 0 ? -2 : -1);
  Trace::current().has_squares |= group.height() > 1;
}

/// The result has x's dtype.
Value ask(Kind kind, Value x, const Span& over) {
  Trace& trace = Trace::current();
  const Group* const group = std::get_if<Group>(&over);
  group != nullptr ? note_axes(*group)
                   : check_enum(std::get<Over>(over), 2, trace.kernel, ": over");
  // Equal requests are one node, but never totals: another signature may tell them apart.
  const bool is_total = over == Span(Over::All);
  const auto is_equal = [&](const Request& r) {
    return !is_total && r.kind == kind && r.over == over;
  };
  const uint64_t number = std::ranges::find_if(trace.requests, is_equal) - trace.requests.begin();
  if (number == trace.requests.size()) trace.requests.push_back({kind, over});

  const Scope scope = group != nullptr ? Scope::group(Extents::row())
                      : is_total       ? Scope::call()
                                       : Scope::item();
  const Id input = x.node();
  const Id node =
      trace.graph.add({Op::Request, trace.graph[input].type, {input, kNone, kNone}, number, scope});
  return {node, x.dtype(), group != nullptr ? Strength::Tensor : Strength::Total};
}

/// `x` as the float in which it is reduced. A group's depends on nothing else in the call.
Value as_float(Value x, const Span& over) {
  if (std::holds_alternative<Group>(over))
    return promote(x, {x.node(), DType::Bool, Strength::Tensor});
  const bool is_wide = x.dtype() == DType::Float64 && x.strength() >= Strength::Total;
  return cast(x, is_wide ? DType::Float64 : accumulator());
}

Value sum_over(Value x, const Span& over) {
  const DType integer = is_unsigned(x.dtype()) ? DType::UInt64 : DType::Int64;
  return ask(Kind::Sum, is_float(x.dtype()) ? as_float(x, over) : cast(x, integer), over);
}

Value mean_over(Value x, const Span& over) {
  const bool is_whole = std::holds_alternative<Over>(over);
  if (!is_float(x.dtype())) x = cast(x, is_whole ? accumulator() : DType::Float32);
  return ask(Kind::Mean, as_float(x, over), over);
}

Value largest_over(Value x, const Span& over) {
  if (is_float(x.dtype())) return ask(Kind::Largest, as_float(x, over), over);
  // Unsigned, with the lowest value at zero.
  const DType word = word_type(x.dtype());
  const Value lowest = cast(integer_range(x.dtype()).lowest, word);
  return cast(ask(Kind::Largest, cast(x, word) - lowest, over) + lowest, x.dtype());
}

Value smallest_over(Value x, const Span& over) {
  return is_float(x.dtype()) ? -largest_over(-x, over) : ~largest_over(~x, over);
}

Scope scope_of(const Span& over, Scope from) {
  const Group* const group = std::get_if<Group>(&over);
  if (group == nullptr) return std::get<Over>(over) == Over::All ? Scope::call() : Scope::item();
  if (group->whole_axes().empty()) {
    resolve_axis(group->height() != 0 ? -2 : -1);
    return Scope::group(extents_of(*group));
  }
  uint32_t axes = 0;
  for (const int axis : group->whole_axes()) {
    const uint32_t bit = 1U << resolve_axis(axis);
    if ((axes & bit) != 0) fail<ValueError>("a reduction names axis ", axis, " twice");
    axes |= bit;
  }
  return Scope::group(from.extents.with_whole(axes));
}

/// How many terms a reduction takes, as a float of `type`.
Id count_terms(Domain from, Scope to, DType type) {
  Graph& graph = current_graph();
  const bool takes_whole_axes = from.scope == Scope::element() && to.level == Level::Group &&
                                to.extents == Extents().with_whole(to.extents.leading_axes() |
                                                                   (to.extents.width != 0 ? 1 : 0));
  if (!takes_whole_axes) {
    const Id one =
        convert(graph, graph.constant(DType::Int64, 1), to.is_local() ? type : DType::Int64);
    return convert(graph, reduce(Op::Sum, one, from, to), type);
  }
  Id count = graph.constant(DType::Int64, 1);
  for (int axis = 0; axis < kMaxRank; ++axis) {
    if (to.extents.along(axis) == 0) continue;
    const Id size = axis == 0 ? row_length(graph, from) : graph.leaf(Op::Size, DType::Int64, axis);
    count = graph.add(Op::Mul, DType::Int64, count, size);
  }
  return convert(graph, count, type);
}

}  // namespace

Group Group::axes(std::span<const int> axes) {
  Axes all{};
  if (axes.empty() || axes.size() > all.size()) {
    throw ValueError(text("axis names ", axes.size(), " axes, but must name 1 to ", all.size()));
  }
  std::ranges::copy(axes, all.begin());
  return {all, axes.size(), 0, 0};
}

Group Group::block(int64_t width) { return {{}, 0, 0, checked_side(width)}; }

Group Group::block(int64_t height, int64_t width) {
  return {{}, 0, checked_side(height), checked_side(width)};
}

Value sum(Value x, Over over) { return sum_over(x, over); }
Value mean(Value x, Over over) { return mean_over(x, over); }
Value amax(Value x, Over over) { return largest_over(x, over); }
Value amin(Value x, Over over) { return smallest_over(x, over); }
Value sum(Value x, const Group& group) { return sum_over(x, group); }
Value mean(Value x, const Group& group) { return mean_over(x, group); }
Value amax(Value x, const Group& group) { return largest_over(x, group); }
Value amin(Value x, const Group& group) { return smallest_over(x, group); }

Value index(int axis) {
  note_axis(axis);
  // Until it is resolved the imm is the body's own axis, sign and all, above kLinear.
  const uint64_t imm = static_cast<uint64_t>(static_cast<uint32_t>(axis)) << 32;
  return value_of(current_graph().leaf(Op::Index, DType::Int64, imm));
}

Value per_block(Value parameter, const Group& block) {
  Trace& trace = Trace::current();
  parameter.node();
  const int slot = parameter.parameter();
  if (slot < 0 || trace.types[slot].form < ArgumentType::Form::ZeroDim) {
    fail<TypeError>(
        "per_block reads a tensor parameter of the kernel, but got ",
        slot < 0 ? "a computed value" : trace.label(slot) + ", which is no such tensor");
  }
  if (!block.whole_axes().empty()) fail<ValueError>("per_block takes a block, but got an axis");
  note_axes(block);
  if (trace.blocks.try_emplace(slot, extents_of(block)).first->second != extents_of(block)) {
    fail<ValueError>(trace.label(slot), " is read by blocks of two sizes");
  }
  return parameter;
}

void per_line(Value parameter, int axis) {
  note_axis(-2);
  Trace::current().blocks[parameter.parameter()] = Extents().with_whole(1U << (-axis - 1));
}

int resolve_axis(int64_t axis) {
  const Trace& trace = Trace::current();
  const int rank = trace.signature.rank;
  if (axis < -rank || axis >= rank) {
    fail<ValueError>("there is no axis ", axis, ": ", trace.label(0), " has ", rank,
                     " dimensions after broadcasting");
  }
  return static_cast<int>(axis < 0 ? -axis - 1 : rank - 1 - axis);
}

Id row_length(Graph& graph, Domain elements) {
  return elements.width == kAnyWidth ? graph.leaf(Op::Size, DType::Int64, 0)
                                     : graph.constant(DType::Int64, elements.width);
}

Id reduce(Op op, Id x, Domain from, Scope to) {
  Trace& trace = Trace::current();
  const Id each = each_of(trace.graph, from);
  const uint64_t number = to.per_item ? 0 : trace.totals++;
  return trace.graph.add({op, trace.graph[x].type, {x, each, kNone}, number, to});
}

Id resolve(const Request& request, Id x) {
  Graph& graph = current_graph();
  const Scope from = domain_of(graph[x]);
  const Scope to = scope_of(request.over, from);
  // Whole rows of several squares would be a group that nothing else is.
  const bool is_band =
      to.is_local() && to.extents.width == Extents::kWhole && to.extents.height != 0;
  if (is_band) {
    fail<ValueError>("the values of squares can be reduced over larger squares or over a tensor, ",
                     "but not along a row");
  }
  if (!to.contains(from) || (from == to && to.is_scalar())) {
    fail<ValueError>(
        "a reduction's value can be reduced again only over groups that hold its own: ",
        "runs in a row, rows in a tensor, or tensors in a list");
  }
  const Domain terms{from, Trace::current().width_of(graph[x])};
  const Id reduced = reduce(request.kind == Kind::Largest ? Op::Largest : Op::Sum, x, terms, to);
  if (request.kind != Kind::Mean) return reduced;
  const DType type = graph[x].type;
  return graph.add(Op::Div, type, reduced, count_terms(terms, to, type));
}

}  // namespace lanewise
