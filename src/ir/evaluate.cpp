// The primitives on single values: for folding constants, and for a call's numbers.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "ir/graph.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

template <std::floating_point T>
T arithmetic(Op op, T a, T b, T c) {
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Fma: return std::fma(a, b, c);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Neg: return -a;
    case Op::Abs: return std::fabs(a);
    default: throw std::logic_error("not a float primitive");
  }
}

template <std::integral T>
T arithmetic(Op op, T a, T b, T /*c*/) {
  const WordOf<T> x = a;
  const WordOf<T> y = b;
  switch (op) {
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Div: return a / b;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::Not: return ~x;
    case Op::Shl: return x << y;
    case Op::Shr: return a >> y;
    default: throw std::logic_error("not an integer primitive");
  }
}

template <class T>
uint64_t apply(const Node& node, T a, T b, T c) {
  switch (node.op) {
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    case Op::Convert:
      return with_machine_type(node.type,
                               [&](auto to) { return to_bits(static_cast<decltype(to)>(a)); });
    default: return to_bits(arithmetic(node.op, a, b, c));
  }
}

}  // namespace

uint64_t evaluate(const Node& node, DType from, uint64_t a, uint64_t b, uint64_t c) {
  if (node.op == Op::Select) return a != 0 ? b : c;
  if (node.op == Op::Bitcast) return a;
  if (node.op == Op::Not && node.type == DType::Bool) return a ^ 1;
  return with_machine_type(from, [&](auto zero) {
    using T = decltype(zero);
    return apply(node, from_bits<T>(a), from_bits<T>(b), from_bits<T>(c));
  });
}

}  // namespace lanewise
