#include "core/text.h"
#include "ir/graph.h"
#include "ir/machine_type.h"
#include "math/function_list.h"

namespace lanewise {
namespace {

constexpr std::array kOpNames{
    "constant", "argument", "position", "load", "row_word", "group_word", "index_low", "index_high",
    "chunk",    "code",     "add",      "sub",  "mul",      "div",        "fma",       "sqrt",
    "neg",      "abs",      "min",      "max",  "and",      "or",         "xor",       "not",
    "shl",      "shr",      "eq",       "ne",   "lt",       "le",         "select",    "bitcast",
    "convert",  "lookup",   "read",     "cast", "call",     "sum",        "largest",   "skip",
    "store",    "raise",    "write"};
static_assert(kOpNames.size() == static_cast<size_t>(Op::Write) + 1);

#define LANEWISE_NAME(name, operands) #name,
constexpr std::array kFunctionNames{LANEWISE_FUNCTIONS(LANEWISE_NAME)};
#undef LANEWISE_NAME

std::string particulars(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::Constant:
      return with_machine_type(
          node.type, [&](auto zero) { return text(" ", from_bits<decltype(zero)>(node.imm)); });
    case Op::Load:
    case Op::Store:
    case Op::RowWord:
    case Op::GroupWord: return text(" #", node.imm);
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

}  // namespace lanewise
