#include "codegen/expression.h"

#include <array>
#include <charconv>
#include <stdexcept>

#include "core/text.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

DType held_as(DType type) { return is_narrow(type) ? DType::UInt32 : type; }

std::string hexadecimal(uint64_t bits) {
  std::array<char, 16> digits{};
  return "0x" +
         std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), bits, 16).ptr);
}

}  // namespace

std::string_view type_name(DType type) {
  switch (held_as(type)) {
    case DType::Bool: return "bool";
    case DType::Int32: return "i32";
    case DType::Int64: return "i64";
    case DType::UInt32: return "u32";
    case DType::UInt64: return "u64";
    case DType::Float32: return "f32";
    default: return "f64";
  }
}

std::string reinterpret(std::string_view value, DType from, DType to) {
  from = held_as(from);
  to = held_as(to);
  if (from == to) return std::string(value);
  const DType word = word_type(from);
  if (from != word && to != word) return reinterpret(reinterpret(value, from, word), word, to);
  if (is_float(from)) return text("bits_", type_name(from), "(", value, ")");
  if (is_float(to)) return text("as_", type_name(to), "(", value, ")");
  return text("TO(", type_name(to), ", ", value, ")");
}

std::string value_name(const Graph& graph, Id id) {
  if (id == kNone) return "";
  const Node& node = graph[id];
  if (node.op != Op::Constant) return text("v", id);
  if (node.type == DType::Bool) return node.imm != 0 ? "true" : "false";
  const DType word = word_type(node.type);
  const std::string digits = hexadecimal(node.imm);
  return reinterpret(word == DType::UInt64 ? text("U64(", digits, ")") : digits + "u", word,
                     node.type);
}

std::string expression(const Graph& graph, const Node& primitive) {
  const DType type = primitive.type;
  const std::string a = value_name(graph, primitive.in[0]);
  const std::string b = value_name(graph, primitive.in[1]);
  const std::string c = value_name(graph, primitive.in[2]);
  const auto infix = [&](std::string_view symbol) { return text(a, " ", symbol, " ", b); };
  // Signed overflow is undefined in C, so signed integers wrap as unsigned ones.
  const auto wrapping = [&](std::string_view symbol) {
    const DType as = is_signed(type) ? word_type(type) : type;
    return reinterpret(text(reinterpret(a, type, as), " ", symbol, " ", reinterpret(b, type, as)),
                       as, type);
  };
  const auto function = [&](std::string_view name) {
    return text(name, "_", type_name(type), "(", a, b.empty() ? "" : ", ", b, c.empty() ? "" : ", ",
                c, ")");
  };
  const bool logical = type == DType::Bool;
  switch (primitive.op) {
    case Op::Add: return wrapping("+");
    case Op::Sub: return wrapping("-");
    case Op::Mul: return wrapping("*");
    case Op::Div: return is_float(type) ? function("div") : infix("/");
    case Op::Fma: return function("fma");
    case Op::Sqrt: return function("sqrt");
    case Op::Neg: return function("neg");
    case Op::Abs: return function("abs");
    case Op::Min: return text(infix("<"), " ? ", a, " : ", b);
    case Op::Max: return text(infix(">"), " ? ", a, " : ", b);
    case Op::And: return infix(logical ? "&&" : "&");
    case Op::Or: return infix(logical ? "||" : "|");
    case Op::Xor: return infix(logical ? "!=" : "^");
    case Op::Not: return (logical ? "!" : "~") + a;
    case Op::Shl: return wrapping("<<");
    case Op::Shr: return infix(">>");
    case Op::Eq: return infix("==");
    case Op::Ne: return infix("!=");
    case Op::Lt: return infix("<");
    case Op::Le: return infix("<=");
    case Op::Select: return text(a, " ? ", b, " : ", c);
    case Op::Bitcast: return reinterpret(a, graph[primitive.in[0]].type, type);
    case Op::Convert: return text("TO(", type_name(type), ", ", a, ")");
    default: throw std::logic_error("not a primitive");
  }
}

}  // namespace lanewise
