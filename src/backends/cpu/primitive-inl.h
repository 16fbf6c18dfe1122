// The primitives on vectors and on single values. Included after simd-inl.h.

using Predicate = uint32_t;

[[maybe_unused]] Predicate predicate(bool on) { return on ? ~0U : 0U; }
[[maybe_unused]] Simd<Predicate> predicate(SimdMask<Predicate> on) {
  return hn::VecFromMask(hn::ScalableTag<Predicate>(), on.raw);
}

template <class T>
T choose(Predicate on, T a, T b) {
  return on != 0 ? a : b;
}
template <class T>
Simd<T> choose(Simd<Predicate> on, Simd<T> a, Simd<T> b) {
  return select(SimdMask<Predicate>{hn::MaskFromVec(on.raw)}, a, b);
}

template <Op kOp>
struct Primitive {
  template <class V>
  static V apply(V a) {
    using std::abs, std::sqrt;
    if constexpr (kOp == Op::Sqrt) return sqrt(a);
    if constexpr (kOp == Op::Neg) return -a;
    if constexpr (kOp == Op::Abs) return abs(a);
    if constexpr (kOp == Op::Not) return ~a;
    if constexpr (kOp == Op::Convert) return a;
  }

  template <class V>
  static auto apply(V a, V b) {
    using std::max, std::min;
    if constexpr (kOp == Op::Add) return a + b;
    if constexpr (kOp == Op::Sub) return a - b;
    if constexpr (kOp == Op::Mul) return a * b;
    if constexpr (kOp == Op::Div) return a / b;
    if constexpr (kOp == Op::Min) return min(a, b);
    if constexpr (kOp == Op::Max) return max(a, b);
    if constexpr (kOp == Op::And) return a & b;
    if constexpr (kOp == Op::Or) return a | b;
    if constexpr (kOp == Op::Xor) return a ^ b;
    if constexpr (kOp == Op::Shl) return a << b;
    if constexpr (kOp == Op::Shr) return a >> b;
    if constexpr (kOp == Op::Eq) return predicate(a == b);
    if constexpr (kOp == Op::Ne) return predicate(a != b);
    if constexpr (kOp == Op::Lt) return predicate(a < b);
    if constexpr (kOp == Op::Le) return predicate(a <= b);
  }

  template <class First, class V>
  static V apply(First a, V b, V c) {
    using std::fma;
    if constexpr (kOp == Op::Fma) return fma(a, b, c);
    if constexpr (kOp == Op::Select) return choose(a, b, c);
  }
};
