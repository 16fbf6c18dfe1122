#include <algorithm>

#include "core/text.h"
#include "ir/graph.h"
#include "ir/machine_type.h"
#include "math/function_list.h"

namespace lanewise {
namespace {

constexpr std::array kOpNames{
    "constant", "index_low", "index_high", "argument",  "position", "index",   "size", "each",
    "load",     "offset",    "field",      "host_word", "chunk",    "code",    "add",  "sub",
    "mul",      "div",       "fma",        "sqrt",      "neg",      "abs",     "min",  "max",
    "and",      "or",        "xor",        "not",       "shl",      "shr",     "eq",   "ne",
    "lt",       "le",        "select",     "bitcast",   "convert",  "lookup",  "read", "cast",
    "call",     "part",      "splice",     "request",   "sum",      "largest", "skip", "store",
    "raise",    "write"};
static_assert(kOpNames.size() == static_cast<size_t>(Op::Write) + 1);

#define LANEWISE_NAME(name, operands) #name,
constexpr std::array kFunctionNames{LANEWISE_FUNCTIONS(LANEWISE_NAME)};
#undef LANEWISE_NAME

std::string particulars(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::Constant:
      return with_machine_type(
          node.type, [&](auto zero) { return text(" ", from_bits<decltype(zero)>(node.imm)); });
    case Op::Argument:
    case Op::Index:
    case Op::Size:
    case Op::Load:
    case Op::Offset:
    case Op::Store:
    case Op::Part:
    case Op::Splice:
    case Op::Request:
    case Op::Field:
    case Op::HostWord: return text(" #", node.imm);
    case Op::Call: return text(" ", kFunctionNames.at(static_cast<uint8_t>(node.imm)));
    case Op::Cast: {
      const CastSpec spec = cast_spec(graph, node);
      return text(" ", name(spec.rounding), spec.saturate ? " saturate" : "");
    }
    default: return "";
  }
}

}  // namespace

std::string describe(const Graph& graph, Id id) {
  const Node& node = graph[id];
  std::string line = is_effect(node.op) ? "" : text("v", id, ": ", node.type, " = ");
  line += kOpNames[static_cast<size_t>(node.op)] + particulars(graph, node);
  for (const Id in : node.in) line += in == kNone ? "" : text(" v", in);
  return line;
}

std::string describe(const Graph& graph, std::span<const Id> roots) {
  // Numbered depth first from the roots, so that the order of the tracing does not show.
  std::string lines;
  std::vector<Id> numbers(graph.size(), kNone);
  std::vector<Id> path(roots.rbegin(), roots.rend());
  for (Id count = 0; !path.empty();) {
    const Id id = path.back();
    const Node& node = graph[id];
    const auto is_new = [&](Id in) { return in != kNone && numbers[in] == kNone; };
    if (const auto next = std::ranges::find_if(node.in, is_new); next != node.in.end()) {
      path.push_back(*next);
      continue;
    }
    path.pop_back();
    if (!is_new(id)) continue;
    numbers[id] = count++;
    lines += text(kOpNames[static_cast<size_t>(node.op)], " ", node.type, " ", node.imm);
    if (node.op == Op::Call) lines += particulars(graph, node);  // a release may renumber them
    for (const Id in : node.in) lines += in == kNone ? "" : text(" v", numbers[in]);
    lines += "\n";
  }
  for (const Id root : roots) lines += text("v", numbers[root], " ");
  return lines;
}

}  // namespace lanewise
