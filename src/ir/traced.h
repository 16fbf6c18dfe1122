// The value type on which the templates of src/math record their primitives.
#pragma once

#include <utility>

#include "ir/graph.h"
#include "ir/machine_type.h"

namespace lanewise::traced {

/// Where new nodes go, until the end of the scope.
class Target {
 public:
  explicit Target(Graph& graph) : outer_(std::exchange(current_, &graph)) {}
  ~Target() { current_ = outer_; }
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  static Graph& graph() { return *current_; }

 private:
  static inline thread_local Graph* current_ = nullptr;
  Graph* outer_;
};

struct Mask {
  Id id;

  static Mask make(Op op, Id a, Id b = kNone) {
    return {Target::graph().add(op, DType::Bool, a, b)};
  }
  friend Mask operator&(Mask a, Mask b) { return make(Op::And, a.id, b.id); }
  friend Mask operator|(Mask a, Mask b) { return make(Op::Or, a.id, b.id); }
  friend Mask operator^(Mask a, Mask b) { return make(Op::Xor, a.id, b.id); }
  friend Mask operator!(Mask a) { return make(Op::Not, a.id); }
};

template <class T>
class Traced {
 public:
  Traced(T constant) : id(Target::graph().constant(dtype_of<T>, to_bits(constant))) {}

  static Traced make(Op op, Id a, Id b = kNone, Id c = kNone) {
    return Traced(Existing{}, Target::graph().add(op, dtype_of<T>, a, b, c));
  }
  /// The bits of a node of any type of this width.
  static Traced of(Id node) { return make(Op::Bitcast, node); }

  friend Traced operator+(Traced a, Traced b) { return make(Op::Add, a.id, b.id); }
  friend Traced operator-(Traced a, Traced b) { return make(Op::Sub, a.id, b.id); }
  friend Traced operator*(Traced a, Traced b) { return make(Op::Mul, a.id, b.id); }
  friend Traced operator/(Traced a, Traced b) { return make(Op::Div, a.id, b.id); }
  friend Traced operator-(Traced a) { return is_float(dtype_of<T>) ? make(Op::Neg, a.id) : 0 - a; }
  friend Traced operator&(Traced a, Traced b) { return make(Op::And, a.id, b.id); }
  friend Traced operator|(Traced a, Traced b) { return make(Op::Or, a.id, b.id); }
  friend Traced operator^(Traced a, Traced b) { return make(Op::Xor, a.id, b.id); }
  friend Traced operator~(Traced a) { return make(Op::Not, a.id); }
  friend Traced operator<<(Traced a, Traced b) { return make(Op::Shl, a.id, b.id); }
  friend Traced operator>>(Traced a, Traced b) { return make(Op::Shr, a.id, b.id); }
  friend Mask operator==(Traced a, Traced b) { return Mask::make(Op::Eq, a.id, b.id); }
  friend Mask operator!=(Traced a, Traced b) { return Mask::make(Op::Ne, a.id, b.id); }
  friend Mask operator<(Traced a, Traced b) { return Mask::make(Op::Lt, a.id, b.id); }
  friend Mask operator<=(Traced a, Traced b) { return Mask::make(Op::Le, a.id, b.id); }
  friend Mask operator>(Traced a, Traced b) { return b < a; }
  friend Mask operator>=(Traced a, Traced b) { return b <= a; }
  friend Traced select(Mask m, Traced a, Traced b) { return make(Op::Select, m.id, a.id, b.id); }
  friend Traced fma(Traced a, Traced b, Traced c) { return make(Op::Fma, a.id, b.id, c.id); }
  friend Traced sqrt(Traced a) { return make(Op::Sqrt, a.id); }
  friend Traced abs(Traced a) { return make(Op::Abs, a.id); }
  friend Traced min(Traced a, Traced b) { return make(Op::Min, a.id, b.id); }
  friend Traced max(Traced a, Traced b) { return make(Op::Max, a.id, b.id); }

  Id id;

 private:
  struct Existing {};
  Traced(Existing /*tag*/, Id node) : id(node) {}
};

/// A select whose first choice a printer may put in a branch.
template <class T>
Traced<T> seldom(Mask condition, Traced<T> slow, Traced<T> fast) {
  return Traced<T>::of(
      Target::graph().add({Op::Select, dtype_of<T>, {condition.id, slow.id, fast.id}, kSeldom}));
}

template <auto Slow, class T>
Traced<T> seldom(Mask condition, Traced<T> x, Traced<T> usual) {
  return seldom(condition, Slow(x), usual);
}

template <class T>
Traced<T> moderate_quotient(Traced<T> x, Traced<T> divisor) {
  return Traced<T>::of(
      Target::graph().add({Op::Div, dtype_of<T>, {x.id, divisor.id, kNone}, kModerate}));
}

template <class To, class From>
Traced<To> bit_cast(Traced<From> x) {
  return Traced<To>::of(x.id);
}

template <class To, class From>
Traced<To> convert(Traced<From> x) {
  return Traced<To>::make(Op::Convert, x.id);
}

}  // namespace lanewise::traced
