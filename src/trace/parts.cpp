// split and concat. A body runs before any width is known, so it only leaves partitions.
#include "trace/parts.h"

#include <algorithm>

#include "core/shape.h"
#include "ir/convert.h"
#include "ir/machine_type.h"
#include "lanewise/tensor.h"
#include "trace/reductions.h"

namespace lanewise {
namespace {

constexpr int64_t kMostParts = 64;

void check_count(std::string_view function, int64_t count) {
  if (count < 1 || count > kMostParts)
    fail<ValueError>(function, " has ", count, " parts, but takes 1 to ", kMostParts);
}

/// Gives the imm of its first part.
uint64_t note(Partition partition) {
  Trace& trace = Trace::current();
  trace.rank_needed = std::max(trace.rank_needed, 1);
  trace.partitions.push_back(std::move(partition));
  return (trace.partitions.size() - 1) * kMostParts;
}

std::vector<Value> parts_of(Value x, Partition partition) {
  const size_t count = partition.shares.size();
  const uint64_t first = note(std::move(partition));
  Graph& graph = current_graph();
  std::vector<Value> parts;
  for (size_t k = 0; k < count; ++k) {
    const Id node = graph.add({.op = Op::Part,
                               .type = graph[x.node()].type,
                               .in = {x.node(), kNone, kNone},
                               .imm = first + k,
                               .width = kNotYetKnown});
    parts.emplace_back(node, x.dtype(), Value::Strength::Tensor);
  }
  return parts;
}

/// A parameter's name if the node is one, for an error.
std::string label_of(Id id) {
  const Trace& trace = Trace::current();
  const Node& node = trace.graph[narrowest(trace.graph, id)];
  return node.op == Op::Argument ? trace.label(static_cast<int>(node.imm)) : "a value";
}

/// The width that a value has on its own. That of a row's value is 1.
int64_t own_width(Id id, std::string_view function) {
  const Trace& trace = Trace::current();
  const Node& node = trace.graph[id];
  if (node.scope == Scope::element()) return trace.width_of(node);
  if (node.scope.is_local() && node.scope.extents.width == Extents::kWhole) return 1;
  fail<ValueError>(function, " takes elements, or the values of rows, but ", label_of(id), " is ",
                   node.scope.is_scalar() ? "a scalar" : "of blocks or columns");
}

/// The widths of a split's parts, with what is left over shared out.
void share_out(Id x, std::vector<int64_t>& widths) {
  const int64_t whole = own_width(x, "split");
  const int64_t sharing = std::ranges::count(widths, kAnyWidth);
  int64_t left = whole;
  for (const int64_t width : widths)
    left = std::max<int64_t>(left - std::max<int64_t>(width, 0), -1);
  if (left < 0 || (sharing == 0 ? left : left % sharing) != 0) {
    fail<ValueError>(label_of(x), " is ", whole, " wide, which does not split into ",
                     std::cmp_equal(sharing, widths.size())
                         ? text(sharing, " equal parts")
                         : text("parts of widths ", std::span<const int64_t>(widths)));
  }
  if (sharing > 0) std::ranges::replace(widths, kAnyWidth, left / sharing);
}

Id with_window(Op op, Id first, Id second, const Window& window, int64_t width) {
  Trace& trace = Trace::current();
  return trace.graph.add({.op = op,
                          .type = trace.graph[first].type,
                          .in = {first, second, kNone},
                          .imm = trace.number_of(window),
                          .width = width});
}

}  // namespace

std::vector<Value> split(Value x, int64_t parts, bool interleaved) {
  check_count("split", parts);
  return parts_of(x, {std::vector<Partition::Share>(parts), interleaved});
}

std::vector<Value> split(Value x, std::span<const Value> widths, bool interleaved) {
  check_count("split", std::ssize(widths));
  Partition partition{{}, interleaved};
  for (const Value& each : widths) {
    if (each.present() && each.strength() == Value::Strength::Tensor) {
      partition.shares.push_back({.like = each.node()});
      continue;
    }
    const std::optional<int64_t> width = each.constant();
    if (!width || *width < kAnyWidth || each.dtype() == DType::Bool) {
      fail<ValueError>(
          "each of split's widths must be a constant integer, -1 for what is left, or ",
          "a tensor's value for its width");
    }
    partition.shares.push_back({*width});
  }
  return parts_of(x, std::move(partition));
}

Value concat(std::span<const Value> parts, bool interleaved) {
  check_count("concat", std::ssize(parts));
  Promoted type = parts[0];
  for (const Value& each : parts) type = common_type(type, each);
  Partition partition{{}, interleaved};
  for (const Value& each : parts) partition.shares.push_back({.like = operand(each, type)});

  Graph& graph = current_graph();
  const DType word = graph[partition.shares[0].like].type;
  Id joined = graph.constant(word, 0);
  for (uint64_t imm = note(partition); const Partition::Share& each : partition.shares) {
    joined = graph.add({.op = Op::Splice,
                        .type = word,
                        .in = {joined, each.like, kNone},
                        .imm = imm++,
                        .width = kNotYetKnown});
  }
  return {joined, type.dtype, Value::Strength::Tensor};
}

Id part(Id x, const Window& window) {
  return with_window(Op::Part, x, kNone, window, window.count);
}

Id splice(Id base, Id x, const Window& window) {
  return with_window(Op::Splice, base, x, window, window.whole);
}

Id resolve_part(const Node& node, std::span<const Partition> partitions,
                std::span<const Id> copies) {
  resolve_axis(-1);
  const bool is_split = node.op == Op::Part;
  const std::string_view function = is_split ? "split" : "concat";
  const auto& [shares, interleaved] = partitions[node.imm / kMostParts];
  std::vector<int64_t> widths;
  for (const auto [width, like] : shares)
    widths.push_back(like == kNone ? width : own_width(copies[like], function));
  if (is_split) share_out(node.in[0], widths);
  if (interleaved && std::ranges::count(widths, widths[0]) != std::ssize(widths)) {
    fail<ValueError>(function, " takes turns among parts of widths ",
                     std::span<const int64_t>(widths), ", but they must be equal");
  }

  const auto which = static_cast<int64_t>(node.imm % kMostParts);
  Window window{0, interleaved ? which : 0, interleaved ? std::ssize(widths) : 1, widths[which]};
  for (int64_t k = 0; const int64_t width : widths) {
    if (width > kMaxExtent - window.whole) fail<ValueError>("concat gives too wide a result");
    window.whole += width;
    if (k++ < which && !interleaved) window.start += width;
  }
  window = window.narrowed(Window::all(window.count));
  return is_split ? part(node.in[0], window) : splice(node.in[0], node.in[1], window);
}

void check_widths(const Node& node) {
  const Graph& graph = current_graph();
  Id first = kNone;
  for (const Id in : node.in) {
    if (in == kNone || graph[in].width == kAnyWidth || graph[in].width == 1) continue;
    if (first == kNone) first = in;
    if (graph[in].width == graph[first].width) continue;
    fail<ValueError>(label_of(in), " is ", graph[in].width, " wide, but meets ", label_of(first),
                     " that is ", graph[first].width, " wide");
  }
}

}  // namespace lanewise
