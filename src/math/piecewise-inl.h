// Functions that choose among their operands. Native min and max drop NaN and disagree on the sign
// of zero, so these compare and select.

template <template <class> class V, class T>
V<T> maximum(V<T> x, V<T> low) {
  return select(low == low, no_less_than(x, low), low);
}

template <template <class> class V, class T>
V<T> minimum(V<T> x, V<T> high) {
  return select(high == high, no_more_than(x, high), high);
}

template <template <class> class V, class T>
V<T> clamp(V<T> x, V<T> low, V<T> high) {
  return minimum(maximum(x, low), high);
}

template <template <class> class V, class T>
V<T> threshold(V<T> x, V<T> bound, V<T> value) {
  return select(x <= bound, value, select(bound != bound, bound, x));
}

template <template <class> class V, class T>
V<T> leaky_relu(V<T> x, V<T> slope) {
  // With a zero slope the limit at -inf is zero, not infinity times zero.
  const V<T> lowest = select(slope == T(0), std::numeric_limits<T>::lowest(),
                             V<T>(-std::numeric_limits<T>::infinity()));
  return select(x > T(0), x, no_less_than(x, lowest) * slope);
}

template <template <class> class V, class T>
V<T> hardshrink(V<T> x, V<T> lambd) {
  return select(abs(x) <= abs(lambd), V<T>(0), select(lambd != lambd, lambd, x));
}
